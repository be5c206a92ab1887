"""The cache of passes over rows: a second launch repeats none of them, and never gets what has gone stale."""

import logging
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from nemo_rl import UserError, load_config
from nemo_rl.config.data import DataConfig
from nemo_rl.data import loaded
from nemo_rl.data.cache import cached, entry, passes
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.file_rows import DatasetRows, FileRows
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.selection import Selection
from nemo_rl.data.template import Template
from nemo_rl.environments.catalog import Environments
from nemo_rl.environments.rewards import Rewards
from nemo_rl.models.tokenizer import prepare_tokenizer
from nemo_rl.runtime.plan.download import download
from nemo_rl.runtime.rl.launch import RLLaunch
from nemo_rl.runtime.supervised.launch import SupervisedLaunch
from tests.support.models import TEMPLATE, tiny_tokenizer
from tests.support.runs import demonstrations, write_rows


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of a cache that is empty at the start of each test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets/nemo_rl/rows"


@contextmanager
def no_passes():
    """Fail if a file's rows are read, or if a list of rows is gone through, split or tokenised."""
    with ExitStack() as stack:
        for owner, name in [
            *((rows, "__iter__") for rows in (FileRows, DatasetRows)),
            *((loaded, name) for name in ("choose_held_out", "unseen_rows")),
            *((DiskList, name) for name in ("__iter__", "map_chunks")),
        ]:
            stack.enter_context(patch.object(owner, name, side_effect=AssertionError(f"{name} was called")))
        yield


def load(name="rows.jsonl", seed=0, **options):
    config = DataConfig(dataset_name=name, **options)
    return [part.table for part in Loader(config, seed, RowParser.demonstration).load()]


def replies(table):
    return [example.row["response"] for example in table]


def tokens(tokenizer=None, limit=100, **options):
    encoder = Encoder(Template(tokenizer or tiny_tokenizer()), DataConfig(**options), limit, "all")
    return [encoder.encode(table, "the rows")[1] for table in load(**options)]


@pytest.mark.parametrize("validation", [{"val_fraction": 0.3}, {"val_dataset_name": "val.jsonl"}])
def test_a_second_launch_gives_the_same_rows_and_warnings_without_a_pass(caplog, validation):
    odd = [{"prompt": "", "response": "x"}, {"prompt": "q", "response": "long " * 50, "note": "unused"}]
    write_rows(Path("rows.jsonl"), [*demonstrations(10), *odd])
    write_rows(Path("val.jsonl"), demonstrations(4, start=8))
    options = {"system_prompt": "s", "ignore_columns": ["absent"], **validation}
    first = tokens(**options)
    warnings = caplog.messages
    caplog.clear()
    with no_passes():
        second = tokens(**options)
    assert list(map(list, second)) == list(map(list, first))
    assert caplog.messages == warnings
    expected = ["Dropped 1 of 12", "not used: note", "Truncated 1 of", "names absent"]
    if "val_dataset_name" in validation:
        expected.append("2 of 4 validation prompts")
    assert all(part in " ".join(warnings) for part in expected)


def test_warnings_that_were_turned_off_are_not_lost(caplog):
    write_rows(Path("rows.jsonl"), [*demonstrations(2), {"prompt": "", "response": "x"}])
    with caplog.at_level(logging.ERROR, "nemo_rl"):
        load()
    load()
    assert "Dropped 1 of 3" in caplog.text


@pytest.mark.parametrize("name", ["copy/rows.jsonl", "copy"])
def test_a_file_with_the_same_size_and_time_is_read_again(name, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("copy").mkdir()
    Path("copy/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: rows.jsonl\n---\n")
    file = write_rows(Path("copy/rows.jsonl"), [{"prompt": "q", "response": "old"}])
    before = file.stat()
    load(name)
    file.write_text(file.read_text().replace("old", "new"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert replies(load(name)[0]) == ["new"]
    with no_passes():
        load(name)


def test_a_file_that_changes_while_it_is_read_is_not_stored():
    file = write_rows(Path("rows.jsonl"), [{"prompt": "q", "response": "old"}])
    original = FileRows.__iter__

    def edit_then_read(rows):
        file.write_text(file.read_text().replace("old", "new"))
        return original(rows)

    with patch.object(FileRows, "__iter__", edit_then_read):
        load()
    file.write_text(file.read_text().replace("new", "old"))
    assert replies(load()[0]) == ["old"]


def test_a_folder_is_read_again_when_it_gains_a_file():
    Path("rows").mkdir()
    write_rows(Path("rows/a.jsonl"), demonstrations(2))
    load("rows")
    write_rows(Path("rows/b.jsonl"), demonstrations(1, start=2))
    assert len(load("rows")[0]) == 3


def test_a_saved_dataset_is_cached_by_its_bytes():
    datasets = pytest.importorskip("datasets")
    for reply in ("old", "new"):
        datasets.Dataset.from_list([{"prompt": "q", "response": reply}]).save_to_disk("saved")
        load("saved")
        with no_passes():
            table = load("saved")[0]
        assert replies(table) == [reply]


@pytest.mark.parametrize(
    "change",
    [
        {"system_prompt": "s"},
        {"prompt_template": "a {prompt}"},
        {"read_limit": 9},
        {"val_fraction": 0.5},
        {"val_max_samples": 1},
        {"dataset_weights": [2]},
        {"dataset_cfg": {"max_samples": 3}},
        {"dataset_cfg": {"filter": {"max_length": 17}}},
        {"limit": 16},
    ],
    ids=str,
)
def test_a_changed_option_gives_what_an_empty_cache_gives(change):
    write_rows(Path("rows.jsonl"), demonstrations(12))
    options = {"val_fraction": 0.25}
    before = list(map(list, tokens(**options)))
    after = list(map(list, tokens(**options | change)))
    assert after == list(map(list, tokens(**options | change, cache_dir="empty")))
    assert after != before


def test_another_seed_holds_out_other_rows_and_parses_none():
    write_rows(Path("rows.jsonl"), demonstrations(20))
    first = replies(load(val_fraction=0.3)[1])
    with patch.object(FileRows, "__iter__", side_effect=AssertionError):
        assert replies(load(seed=1, val_fraction=0.3)[1]) != first


def test_a_changed_template_variable_is_noticed_even_if_a_simple_chat_hides_it(stage):
    write_rows(Path("rows.jsonl"), demonstrations(1))
    Path("own.jinja").write_text("{% if 'say' in messages[0].content %}{{ word }}{% endif %}" + TEMPLATE)
    for word in ("aaa", "bbb"):
        policy = stage("sft", "policy.chat_template=own.jinja", f"policy.chat_template_kwargs.word={word}").policy
        tokenizer, _ = prepare_tokenizer(policy, policy.model_name)
        assert tokenizer.decode(tokens(tokenizer)[0][0][0].tokens.tolist()).startswith(word)


def test_other_code_of_the_library_has_its_own_entries(monkeypatch):
    Path("library/data").mkdir(parents=True)
    monkeypatch.setattr(passes, "OUR_FOLDER", Path("library"))
    monkeypatch.setattr(passes, "_code_hash", passes._code_hash.__wrapped__)
    rows = DiskList([1], Path("cache"))
    results = []
    for number, code in enumerate(["a = 1", "a = 1", "a = 2"]):
        Path("library/data/parsing.py").write_text(code)
        results.append(cached(rows, "number", [], lambda number=number: number))
    assert results == [0, 0, 2]


def test_the_users_reader_always_runs_and_its_rows_are_parsed_once():
    Path("reader.py").write_text("def read():\n    yield {'prompt': 'q', 'response': open('other.txt').read()}\n")
    for reply in ("old", "new"):
        Path("other.txt").write_text(reply)
        load("unused", dataset_class="reader.py:read")
        with patch.object(Loader, "_parse_all", side_effect=AssertionError):
            assert replies(load("unused", dataset_class="reader.py:read")[0]) == [reply]


def test_another_process_finds_the_same_entries():
    program = (
        "from nemo_rl.data.loading import DataConfig, Loader, RowParser\n"
        "config = DataConfig(dataset_name='generated:arithmetic-replies', read_limit=9, cache_dir='own')\n"
        "Loader(config, 0, RowParser.demonstration).load()\n"
    )
    for seed in ("1", "2"):  # sets have another order in each
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert sorted(file.name.split("-")[0] for file in Path("own").iterdir()) == ["rows", "split"]


def test_a_readers_first_row_is_refused_before_the_rest_is_read():
    Path("reader.py").write_text("def read():\n    yield {'odd': 1}\n    raise RuntimeError\n")
    with pytest.raises(UserError, match="row 1: there is no reply"):
        load("unused", dataset_class="reader.py:read")


def test_the_search_for_images_is_cached():
    config = DataConfig(dataset_name="rows.jsonl")
    for row, expected in [({"prompt": "q"}, False), ({"prompt": "q", "image": "a.png"}, True)]:
        write_rows(Path("rows.jsonl"), [row])
        Loader(config, 0, RowParser.task).has_media(Selection.training(config))
        with no_passes():
            assert Loader(config, 0, RowParser.task).has_media(Selection.training(config)) is expected


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data.replace(b" ok", b" no"),
        lambda data: data[:-24] + b"\1" + data[-23:],
    ],
    ids=["empty", "cut", "zeros", "edited", "trailer"],
)
def test_a_damaged_cache_is_rebuilt(cache, damage):
    write_rows(Path("rows.jsonl"), demonstrations(5))
    expected = (list(load()[0]), list(tokens(val_fraction=0.2)[0]))
    for file in cache.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert (list(load()[0]), list(tokens(val_fraction=0.2)[0])) == expected
    with no_passes():
        tokens(val_fraction=0.2)


def test_an_interrupted_writer_leaves_nothing_and_a_killed_ones_file_is_removed(cache):
    write_rows(Path("rows.jsonl"), demonstrations(5))
    with patch.object(entry, "_Index", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        load()
    assert not list(cache.iterdir())
    killed, writing = (f"rows-{'0' * 32}.entry.{word}.partial" for word in ("killed", "writing"))
    for name, age in [(killed, 3600), (writing, 0), ("the-users-own.partial", 3600)]:
        (cache / name).touch()
        os.utime(cache / name, (time.time() - age,) * 2)
    load()
    assert sorted(file.name for file in cache.glob("*.partial")) == [writing, "the-users-own.partial"]


def test_only_entries_that_nobody_has_read_for_a_month_are_removed(cache, monkeypatch):
    rows = DiskList([1], cache)
    for name in ("unused", "launched", "running"):
        cached(rows, name, [], lambda: DiskList([2]))
    running = cached(rows, "running", [], pytest.fail)
    (cache / f"download-{'0' * 32}").touch()
    for file in cache.iterdir():
        os.utime(file, (time.time() - 31 * 24 * 3600,) * 2)
    cached(rows, "launched", [], pytest.fail)
    monkeypatch.setattr(entry, "_MARKING_SECONDS", -1)
    assert running[0] == 2
    cached(rows, "new", [], list)
    assert sorted(file.name.split("-")[0] for file in cache.iterdir()) == ["download", "launched", "new", "running"]


@pytest.mark.parametrize("problem", ["belongs to another user", "other users can write"])
def test_an_entry_that_another_user_may_have_written_is_not_loaded(cache, caplog, monkeypatch, problem):
    rows = DiskList([1], cache)
    cached(rows, "word", [], lambda: "theirs")
    (file,) = cache.iterdir()
    if "write" in problem:
        file.chmod(0o666)
    elif os.geteuid() == 0:
        os.chown(file, 1234, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    with patch("pickle.loads", side_effect=AssertionError):
        assert cached(rows, "word", [], lambda: "ours") == "ours"
    assert problem in caplog.text


def test_writers_at_the_same_time_agree_and_rows_outlive_the_cache(cache):
    rows = demonstrations(300)
    write_rows(Path("rows.jsonl"), rows)
    with ThreadPoolExecutor(4) as threads:
        tables = list(threads.map(lambda _: load()[0], range(4)))
    with no_passes():
        tables.append(load()[0])
    assert sorted(file.name.split("-")[0] for file in cache.iterdir()) == ["rows", "split"]
    for file in cache.iterdir():
        file.unlink()
    assert all(replies(table) == [row["response"] for row in rows] for table in tables)


def test_a_cache_that_cannot_be_written_gives_one_warning(tmp_path, caplog):
    write_rows(Path("rows.jsonl"), demonstrations(3))
    assert len(tokens(cache_dir=str(tmp_path / "rows.jsonl/cache"))[0]) == 3
    assert caplog.text.count("data.cache_dir: cannot write") == 1


def test_values_from_the_environment_are_not_saved(cache, monkeypatch, caplog):
    monkeypatch.setattr("nemo_rl.config.masking._masks", {})
    monkeypatch.setenv("FILE", "Zq7secret-rows.jsonl")
    monkeypatch.setenv("SYSTEM", "The code is Zq7secret.")
    write_rows(Path(os.environ["FILE"]), [*demonstrations(3), {"prompt": "", "response": "x"}])
    overrides = ["policy.model_name=m", "data.dataset_name=${oc.env:FILE}", "data.system_prompt=${oc.env:SYSTEM}"]
    loader = Loader(load_config("sft", None, overrides).data, 0, RowParser.demonstration)
    first = list(loader.load()[0].table)
    assert not any(b"Zq7secret" in file.read_bytes() for file in cache.iterdir())
    with no_passes():
        second = loader.load()[0].table
    assert list(second) == first
    assert caplog.messages[0] == caplog.messages[1]

    monkeypatch.setattr("nemo_rl.config.masking._masks", {})  # as in a launch that has these values written out
    assert list(loader.load()[0].table) == first


def tasks_of(config):
    return Loader(config.data, 0, RowParser.task).load()[0].table


def test_a_changed_reward_is_checked_again(toy):
    def check(code):
        Path("own.py").write_text(code)
        config = toy("grpo.env.reward=own.py:reward")
        with Rewards.open(config.env, "grpo.env", []) as rewards:
            rewards.check(tasks_of(config))

    check("def reward(response, answer): return 1 / (answer + 1)")
    with pytest.raises(UserError, match="line 2: ZeroDivisionError"):
        check("def reward(response, answer): return 1 / (answer - 1)")


def test_a_changed_tool_and_the_users_prepare_reach_the_tasks(toy):
    def prepared(*overrides):
        config = toy(*overrides)
        with Environments.open(config.env, "grpo.env") as environments:
            return environments.prepare(tasks_of(config))[0]

    for word in ("old", "new"):
        Path("tool.py").write_text(f"def look(query: str) -> str:\n    '{word}'\n")
        assert prepared("grpo.env.tools=[tool.py:look]").tools[0]["function"]["description"] == word

    Path("own.py").write_text(
        "import dataclasses, nemo_rl\n"
        "class Own(nemo_rl.Environment):\n"
        "    def prepare(self, task): return dataclasses.replace(task, answer=open('answer.txt').read())\n"
    )
    for word in ("old", "new"):
        Path("answer.txt").write_text(word)
        assert prepared("grpo.env.name=own.py:Own").answer == word


def test_a_changed_prompt_limit_is_applied(toy):
    config = toy()
    template = Template(tiny_tokenizer())
    lengths = PromptRenderer(template, 100, config.data).lengths(tasks_of(config))
    for limit in (100, min(lengths)):
        kept = PromptRenderer(template, limit, config.data).within_limit(tasks_of(config), "the rows")
        assert len(kept) == sum(length <= limit for length in lengths)


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("sft", []),
        ("dpo", []),
        ("rm", []),
        ("grpo", ["grpo.env={name: math, data_source_key: answer}"]),
    ],
)
def test_the_launch_after_a_download_makes_no_pass(stage, algorithm, overrides):
    config = stage(algorithm, *overrides)
    assert "rows are tokenised and cached" in "\n".join(download(config))
    with no_passes(), ExitStack() as stack:
        launch = RLLaunch(config, stack) if algorithm == "grpo" else SupervisedLaunch(config)
    assert launch.inputs.validation


def test_a_download_can_leave_the_rows_to_the_run(stage, cache):
    list(download(stage("sft"), tokenize=False))
    assert not cache.exists()

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from nemo_rl.config.data import DataConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.errors import UserError


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, *rows):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"question": row} if isinstance(row, str) else row) + "\n" for row in rows))
    return name


def load_rows(name, seed=0, **options):
    config = DataConfig(dataset_name=name, **options)
    return Loader(config, seed if config.dataset_cfg.seed is None else config.dataset_cfg.seed, RowParser.task).load()


def load(name, seed=0, **options):
    return tuple(list(rows.table) for rows in load_rows(name, seed, **options))


def prompts(tasks):
    return [task.messages[-1]["content"] for task in tasks]


def test_public_files_work_unedited(public_data, caplog):
    train, validation = load(str(public_data / "gsm8k"), val_dataset_key="test")
    assert (len(train), len(validation), train[0].answer) == (7473, 1319, "72")
    assert all(re.fullmatch(r"-?\d+", task.answer) for task in train + validation)
    tasks, _ = load(sorted(map(str, (public_data / "math").glob("*.jsonl"))))
    assert all(task.answer is not None for task in tasks)
    assert {task.dataset: task.answer for task in tasks[::-1]} == {"aime24": "204", "amc23": 27, "mawps_singleop": 14}
    assert "aime24.jsonl: These text columns are not in the prompt" in caplog.text
    assert "model_solutions.jsonl" in caplog.text


def test_arithmetic_is_right_and_never_trains_on_a_test_question():
    train, test = load("generated:arithmetic", val_dataset_key="test")

    def operands(task):
        return tuple(sorted(map(int, re.fullmatch(r"What is (\d+) \+ (\d+)\?", task.row["question"]).groups())))

    trained, tested = set(map(operands, train)), set(map(operands, test))
    assert len(test) == len(tested) == 200
    assert not trained & tested
    assert trained | tested == {(a, b) for a in range(10, 60) for b in range(a, 60)}
    assert all(task.answer == str(sum(operands(task))) and task.dataset == "arithmetic" for task in train + test)
    assert load("generated:arithmetic", seed=1) == (train, [])


def test_globs_and_folders():
    write("all/b.jsonl", "b")
    write("all/a [1].jsonl", "a")
    write("all/.ipynb_checkpoints/a.jsonl", "hidden")
    for name in ("all", "all/", "all/*.jsonl", "all/**", ["all/a [1].jsonl", "all/b.jsonl"]):
        assert prompts(load(name)[0]) == ["a", "b"]


def test_a_folder_has_the_splits_in_its_file_names():
    for name in ("train-1", "train-0", "my_test", "validation/0", "latest"):
        write(f"set/{name}.jsonl", name)
    assert list(map(prompts, load("set", val_dataset_name="set"))) == [["train-0", "train-1"], ["validation/0"]]
    assert list(map(prompts, load("set", dataset_key="latest", val_dataset_key="test"))) == [["latest"], ["my_test"]]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["a/x.jsonl", "a/y.v2.jsonl"], ["x", "y.v2"]),
        (["a/x.jsonl", "b/x.jsonl"], ["a_x", "b_x"]),
        (["a/x.jsonl", "a/x.json"], ["x_1", "x_2"]),
    ],
)
def test_each_source_has_its_own_short_name(names, labels):
    assert [task.dataset for task in load([write(name, "q") for name in names])[0]] == labels


def test_named_columns_and_the_system_prompt():
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "b"}]
    rows = [{"text": "a", "info": {"gold": 0}}, {"text": own, "info": {"gold": 1}}]
    tasks, _ = load(write("a.jsonl", *rows), prompt_key="text", answer_key="info.gold", system_prompt="ours")
    assert [(task.messages[0]["content"], task.answer) for task in tasks] == [("ours", 0), ("own", 1)]
    assert [task.row for task in tasks] == rows
    assert tasks[1].location == "a.jsonl, line 2"


def test_max_samples_draws_training_rows_by_seed():
    def draw(run_seed, **options):
        train, test = load("generated:arithmetic", run_seed, val_dataset_key="test", dataset_cfg=options)
        assert (len(set(prompts(train))), len(test)) == (20, 200)
        return train

    assert draw(1, max_samples=20) == draw(2, max_samples=20, seed=1) != draw(2, max_samples=20)
    assert len(load(write("a.jsonl", "a"), dataset_cfg={"max_samples": 20})[0]) == 1


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ({"dataset_key": "train_sft"}, "data.dataset_key has no effect"),
        ({"subset": "main", "val_dataset_name": "b.jsonl"}, "data.subset has no effect"),
        ({"val_dataset_key": "test", "val_dataset_name": "b.jsonl"}, "data.val_dataset_key has no effect"),
        ({"system_prompt": "ours"}, "data.system_prompt has no effect"),
        ({"shuffle": False, "dataset_cfg": {"seed": 1}}, "data.dataset_cfg.seed has no effect"),
        ({"val_dataset_name": "*.jsonl"}, "1 of 2 validation prompts are also training prompts"),
    ],
)
def test_the_user_is_told_once(options, notice, caplog):
    write("b.jsonl", "b")
    load(
        write("a.jsonl", {"prompt": [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]}), **options
    )
    assert len([message for message in caplog.messages if not message.startswith("Reading")]) == 1
    assert notice in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("data/train.jsonl", {}, "data.dataset_name: data/train.jsonl: no such file"),
        ("data/*.jsonl", {}, "data.dataset_name: .* no such file"),
        ("~nobody-at-all/a.jsonl", {}, "no such file"),
        ([""], {}, "data.dataset_name: the name is empty"),
        ("generated:sums", {}, "generated:arithmetic"),
        ("generated:arithmetic", {"val_dataset_key": "dev"}, r"data.val_dataset_key to one of \['train', 'test'\]"),
        ("a.jsonl", {"val_dataset_key": "test"}, "data.val_dataset_key would validate on the training rows"),
        ("a.jsonl", {"val_dataset_name": "empty.jsonl"}, "data.val_dataset_name: empty.jsonl: the file is empty"),
        ("a.jsonl", {"answer_key": "gold"}, r"line 1: there is no column 'gold'.*\['question'\]"),
        ("odd.jsonl", {}, r"odd.jsonl, line 2: .*\['text'\].*data.prompt_key"),
    ],
)
def test_mistakes_are_named(name, options, message):
    write("a.jsonl", "a")
    write("empty.jsonl")
    write("odd.jsonl", "a", {"text": "b"})
    with pytest.raises(UserError, match=message):
        load(name, **options)


def test_the_fingerprint_follows_content_and_not_paths():
    def of(name, *rows, **options):
        return load_rows(write(name, *rows), **options)[0].fingerprint

    original = of("a.jsonl", "a", "b")
    assert of("moved/b.json", "a", "b") == original
    assert of("a.jsonl", "b", "a") != original
    assert of("a.jsonl", "a", {"question": "b", "tests": [1]}) != original
    assert of("a.jsonl", "a", "b", system_prompt="s") != original


# `datasets` reads its environment on import, so these cases get a process of their own.
LOAD_EACH = """
import json, sys
from nemo_rl.config.data import DataConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.errors import UserError

for options in json.loads(sys.argv[1]):
    try:
        loaded = Loader(DataConfig(**options), 0, RowParser.task).load()
        result = [[task.row["question"] for task in rows.table] for rows in loaded]
    except UserError as error:
        result = str(error)
    print(json.dumps([result, "datasets" in sys.modules]))
"""


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET


def write_hub_copy(folder, *subsets):
    configs = []
    for subset in subsets:
        files = [{"split": split, "path": f"{subset}/{split}.jsonl"} for split in ("train", "test")]
        configs.append({"config_name": subset, "data_files": files})
        for file in files:
            write(f"{folder}/{file['path']}", f"{subset} {file['split']}")
    Path(folder, "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")


def test_hub_data_sets(tmp_path):
    write_hub_copy("two", "main", "socratic")
    write_hub_copy("one", "default")
    cases = [
        {"dataset_name": "data/train.jsonl"},
        {"dataset_name": "two", "subset": "socratic", "val_dataset_name": ["two", "one"]},
        {"dataset_name": "two"},
        {"dataset_name": "two", "subset": "mian"},
        {"dataset_name": "one", "dataset_key": "train_sft"},
        {"dataset_name": "someone/nothing"},
    ]
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        output = subprocess.check_output([sys.executable, "-c", LOAD_EACH, json.dumps(cases)], env=environment)
        hub.shutdown()
    results, imported = zip(*map(json.loads, output.splitlines()), strict=True)
    missing_file, loaded, no_subset, wrong_subset, wrong_split, unknown = results
    assert "no such file" in missing_file and not imported[0]
    assert loaded == [["socratic train"], ["socratic test", "default test"]]
    assert all("data.subset" in message and "socratic" in message for message in (no_subset, wrong_subset))
    assert "data.dataset_key to one of ['train', 'test']" in wrong_split
    assert unknown.startswith("data.dataset_name: someone/nothing: not a local path")

"""Folders and their splits, remote and custom sources, mixing, holding out, and samplers."""

import json
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from nemo_rl import UserError, train
from nemo_rl.config.data import DataConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from tests.support.runs import read_rows, untimed, write_rows


def load(name, **options):
    parts = Loader(
        DataConfig(dataset_name=name if isinstance(name, list) else str(name), **options), 0, RowParser.task
    ).load()
    return [[task.messages[-1]["content"] for task in rows.table] for rows in parts]


def questions(*texts):
    return [{"question": text} for text in texts]


def test_each_source_can_have_its_own_split_and_stray_files_are_named(tmp_path, caplog):
    for name in ("train", "extra"):
        write_rows(tmp_path / f"{name}.jsonl", questions(name))
    assert load([str(tmp_path)] * 2, dataset_key=["extra", "train"])[0] == ["extra", "train"]
    assert "extra.jsonl, which are not read" in caplog.text


@pytest.mark.parametrize("source", ["", "train.jsonl"], ids=["folder", "file"])
def test_a_slice_takes_some_of_a_splits_rows(tmp_path, source, caplog):
    write_rows(tmp_path / "train.jsonl", questions(*"abcdef"))
    rows = load(tmp_path / source, dataset_key="train[:3]", val_dataset_key="train[-2:]")
    assert rows == [["a", "b", "c"], ["e", "f"]]
    assert load(tmp_path / source, dataset_key="train[2:-1]")[0] == ["c", "d", "e"]
    assert "no effect" not in caplog.text


def folder_of(folder, *names):
    """Write a file for each name, whose one question is that name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / f"{name}.jsonl", questions(name))
    return folder


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("training", "testing"),
        ("trainset", "testset"),
        ("train2017", "val2017"),
        ("myTrainData", "myTestData"),
        ("gsm8ktrain", "gsm8ktest"),
        ("训练集", "测试集"),
        ("train/unit_tests/a", "test/a"),
        ("GSM8KTrain", "GSM8KTest"),
        ("Train", "evaluation"),
        ("train-00000-of-00001", "eval"),
        ("train", "held_out"),
        ("train", "hold-out"),
        ("train", "testmini"),
        ("train/web_dev", "test/train_like"),
        ("train/test", "test/train"),
        ("en/training/a", "en/Testing/a"),
        ("train_test_split/train", "train_test_split/test"),
    ],
)
def test_held_out_files_validate_and_never_train(tmp_path, trained, held_out):
    folder = folder_of(tmp_path, trained, held_out)
    assert load(folder, val_dataset_name=str(folder)) == [[trained], [held_out]]


def test_words_that_only_contain_a_split_name_none(tmp_path):
    names = ["constraints", "contest", "devices", "interval", "latest", "pretraining", "values"]
    assert load(folder_of(tmp_path, *names))[0] == names


@pytest.mark.parametrize(
    ("names", "doubted"),
    [
        (["test"], "test"),
        (["data", "testing"], "testing"),
        (["train", "test_train"], "test_train"),
        (["trainval", "test"], "trainval"),
        (["mathtrain", "mathtest"], "mathtest"),
        (["math", "mathtest"], "mathtest"),
        (["train/x_train/a", "train/x_test/a"], "train/x_test/a"),
        (["cooking", "training_tips"], "training_tips"),
        (["train/a", "test/train/a"], "test/train/a"),
        (["train/x_train", "train/x_test"], "train/x_test"),
        (["training_data/all", "training_data/test"], "training_data/test"),
        (["math/train", "unit_tests/train"], "unit_tests/train"),
    ],
)
def test_a_folder_whose_training_files_are_not_clear_is_refused_with_its_files(tmp_path, names, doubted):
    with pytest.raises(UserError, match=rf": {doubted}\.jsonl\. The folder has") as refusal:
        load(folder_of(tmp_path, *names))
    assert all(f"{name}.jsonl" in str(refusal.value) for name in names)


@pytest.mark.parametrize("fold", ["fold", "split_"])
def test_the_folds_of_a_cross_validation_are_not_joined(tmp_path, fold):
    folder = folder_of(tmp_path, f"{fold}0/train", f"{fold}0/dev", f"{fold}1/train", f"{fold}1/dev")
    with pytest.raises(UserError, match=rf"several folds.*{fold}0/train\.jsonl, {fold}1/train\.jsonl"):
        load(folder)
    assert load(folder / f"{fold}1")[0] == [f"{fold}1/train"]


def test_a_split_can_be_asked_for_by_any_spelling_and_an_unclear_file_by_its_name(tmp_path):
    folder = folder_of(tmp_path, "training", "trainval", "eval/test", "eval/dev")
    assert load(folder, dataset_key="training", val_dataset_key="testing") == [["training"], ["eval/test"]]
    assert load(folder, dataset_key="trainval", val_dataset_key="dev") == [["trainval"], ["eval/dev"]]


def test_the_data_sets_own_folder_may_be_named_for_a_split(tmp_path):
    train = folder_of(tmp_path / "train", "a", "web_dev")
    test = folder_of(tmp_path / "test", "b", "train_like")
    assert load(train, val_dataset_name=str(test)) == [["a", "web_dev"], ["b", "train_like"]]
    with pytest.raises(UserError, match=r"not clear .*train_like\.jsonl"):
        load(test)
    project = folder_of(tmp_path / "other/test", "train", "test")
    assert load(project, val_dataset_key="test") == [["train"], ["test"]]
    with pytest.raises(UserError, match=r"not clear .*math_test\.jsonl"):
        load(folder_of(tmp_path / "training", "sft_train", "math_test"))


def test_a_glob_brings_no_held_out_file_into_training_unasked(tmp_path):
    folder_of(tmp_path, "a/train", "a/testing", "train/web_dev")
    for pattern in ("a/*.jsonl", "**/*.jsonl", "a/t*"):
        with pytest.raises(UserError, match=r"also matches .*a/testing\.jsonl\. Narrow"):
            load(tmp_path / pattern)
    assert load(tmp_path / "*/testing*")[0] == ["a/testing"]
    both = load(tmp_path / "train/*.jsonl", val_dataset_name=f"{tmp_path}/a/*.jsonl")
    assert both == [["train/web_dev"], ["a/testing", "a/train"]]


def test_the_files_that_are_read_are_named(tmp_path, caplog):
    folder = folder_of(tmp_path, *(f"train-{number:03}" for number in range(200)), "test")
    (folder / "dataset_info.json").write_text("{}")
    (folder / "~$train.xlsx").write_text("")
    load(folder)
    first = ", ".join(f"train-{number:03}.jsonl" for number in range(6))
    assert caplog.messages == [
        f"Reading the split 'train' of {folder} from {first}, ..., train-199.jsonl (200 in all). "
        "Held out by their names: test.jsonl."
    ]


def test_folders_of_save_to_disk(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list(questions("a", "b", "c"))
    rows.select([2, 0]).with_format("numpy", columns=[]).save_to_disk(tmp_path / "one", num_shards=2)
    assert load(tmp_path / "one")[0] == ["c", "a"]
    datasets.DatasetDict(train=rows.select([0]), test_sft=rows.select([1])).save_to_disk(tmp_path / "two")
    # This leaves a file of other rows in the folder.
    datasets.load_from_disk(tmp_path / "two")["train"].map(lambda row: {"question": "mapped"})
    assert load(tmp_path / "two", val_dataset_key="test_sft") == [["a"], ["b"]]
    assert load(f"file://{tmp_path}/two", val_dataset_key="test") == [["a"], ["b"]]
    next((tmp_path / "one").glob("*.arrow")).unlink()
    with pytest.raises(UserError, match="one: cannot be loaded as a data set written by save_to_disk"):
        load(tmp_path / "one")


def test_verl_s_and_skyrl_s_parquet_rows(tmp_path):
    for column in ("reward_model", "reward_spec"):
        row = {"data_source": "x", "prompt": [{"role": "user", "content": "q"}], column: {"ground_truth": "7"}}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
        (task,) = Loader(DataConfig(dataset_name=str(tmp_path / "a.parquet")), 0, RowParser.task).load()[0].table
        assert (task.messages, task.answer) == (row["prompt"], "7")


def test_files_globs_and_folders_on_a_web_server(tmp_path):
    (tmp_path / "set").mkdir()
    for name in ("train-0", "train-1", "test"):
        write_rows(tmp_path / f"set/{name}.jsonl", questions(name))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/set"
        assert load(f"{url}/train-*.jsonl", val_dataset_name=f"{url}/test.jsonl") == [["train-0", "train-1"], ["test"]]
        write_rows(tmp_path / "set/test.jsonl", questions("next"))
        assert load(f"{url}/", val_dataset_key="test") == [["train-0", "train-1"], ["next"]]
        with pytest.raises(UserError, match=r"gone\.jsonl: no such file"):
            load(f"{url}/gone.jsonl")
        server.shutdown()
    assert load(f"file://{tmp_path}/set", val_dataset_key="test") == [["train-0", "train-1"], ["next"]]
    with pytest.raises(UserError, match="nosuch://a: cannot be read"):
        load("nosuch://a")


def test_a_file_on_the_web_comes_through_the_proxy(tmp_path, monkeypatch):
    write_rows(tmp_path / "train.jsonl", questions("relayed"))
    write_rows(tmp_path / "test.jsonl", questions("too"))

    class Proxy(SimpleHTTPRequestHandler):
        def translate_path(self, url):
            return str(tmp_path / url.removeprefix("http://files.invalid/"))

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        rows = load("http://files.invalid/train.jsonl", val_dataset_name="http://files.invalid/test.jsonl")
        proxy.shutdown()
    assert rows == [["relayed"], ["too"]]


def test_sources_are_mixed_by_weight(tmp_path):
    names = [str(write_rows(tmp_path / f"{c}.jsonl", questions(*(f"{c}{i}" for i in range(10))))) for c in "ab"]
    counts = Counter(load(names, dataset_weights=[2.3, 0.5])[0])
    assert sorted(n for text, n in counts.items() if text[0] == "a") == [2] * 7 + [3] * 3
    assert [n for text, n in counts.items() if text[0] == "b"] == [1] * 5


def test_a_held_out_fraction_never_parts_a_repeated_prompt(tmp_path):
    texts = [str(i) for i in range(50)]
    trained, held = load(write_rows(tmp_path / "a.jsonl", questions(*texts)), val_fraction=0.2)
    assert (len(held), sorted(trained + held)) == (10, sorted(texts))
    again, twice = load(write_rows(tmp_path / "a.jsonl", questions(*texts[::-1], *texts)), val_fraction=0.2)
    assert (set(again), sorted(twice)) == (set(trained), sorted(held * 2))
    with pytest.raises(UserError, match="leaves none"):
        load(write_rows(tmp_path / "a.jsonl", questions("a")), val_fraction=0.5)


READER = """
class Lines:
    def __init__(self, data_files, ending):
        self.lines = [line + ending for file in data_files for line in open(file).read().split()]
    def __len__(self):
        return len(self.lines)
    def __getitem__(self, index):
        return {"question": self.lines[index % len(self.lines)]}

def broken(path):
    yield {"question": 1 / 0}
"""


def test_a_custom_class_reads_any_format(tmp_path):
    (tmp_path / "mine.py").write_text(READER)
    (tmp_path / "a.txt").write_text("x y")
    options = dict(dataset_class=f"{tmp_path}/mine.py:Lines", dataset_kwargs={"ending": "?"})
    assert load(tmp_path / "a.txt", **options)[0] == ["x?", "y?"]
    with pytest.raises(UserError, match=r"data\.dataset_class: `broken` .*ZeroDivisionError.*line 11"):
        load(tmp_path / "a.txt", dataset_class=f"{tmp_path}/mine.py:broken")


SAMPLER = """
import json, torch

class Curriculum:
    def __init__(self, data_source, log):
        self.weights, self.log = torch.tensor([float(row["answer"] > 1) for row in data_source]), log
    def __iter__(self):
        while True:
            yield torch.multinomial(self.weights, 1)[0]
    def update(self, indices, rewards):
        self.weights[indices] += 10 * torch.tensor(rewards)
        json.dump([indices, rewards], open(self.log, "w"))

class Wild:
    def __iter__(self):
        return iter([99])
"""


def test_a_sampler_gets_rewards_back_and_resumes_exactly(toy, tmp_path):
    (tmp_path / "mine.py").write_text(SAMPLER)
    options = [f"data.sampler={tmp_path}/mine.py:Curriculum", f"data.sampler_kwargs.log={tmp_path}/told.json"]
    whole = train(toy(*options, "grpo.max_num_steps=4", "grpo.val_period=2", f"logger.log_dir={tmp_path}/whole"))
    indices, rewards = json.loads((tmp_path / "told.json").read_text())
    rows = read_rows(whole.log_dir / "rollouts/step_4.jsonl")
    assert [row["answer"] for row in rows[::4]] == indices and min(indices) > 1
    assert rewards == pytest.approx([sum(row["reward"] for row in rows[i : i + 4]) / 4 for i in (0, 4, 8)])
    train(toy(*options))
    assert untimed(train(toy(*options, "grpo.max_num_steps=4")).metrics) == untimed(whole.metrics)
    with pytest.raises(UserError, match=r"data\.sampler: .*from 0 to 6, and gave \[99\]"):
        train(toy(f"data.sampler={tmp_path}/mine.py:Wild", "checkpoint.resume=never"))

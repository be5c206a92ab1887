"""CSV, remote and custom sources, mixing, holding out, and samplers."""

import gzip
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
from nemo_rl.data import files
from nemo_rl.data.loading import Loader
from nemo_rl.data.shapes import Shapes
from tests.support.runs import read_rows, untimed, write_rows

ROWS = [{"question": 'say "a, b; c"\nnow', "answer": "1,5"}, {"question": "café", "answer": "007"}]
CSV = 'question,answer\n"say ""a, b; c""\nnow","1,5"\ncafé,007\n'


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [row.values for row in files.read_file(path)]


def load(name, **options):
    parts = Loader(
        DataConfig(dataset_name=name if isinstance(name, list) else str(name), **options), 0, Shapes.task
    ).load()
    return [[task.messages[-1]["content"] for task in rows.table] for rows in parts]


def questions(*texts):
    return [{"question": text} for text in texts]


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        'question;answer\n"say ""a, b; c""\nnow";1,5\ncafé;007',
        'sep=;\nquestion;answer\n"say ""a, b; c""\nnow";1,5\ncafé;007',
        'question\tanswer\t\n"say ""a, b; c""\nnow"\t1,5\t\ncafé\t007\t\n',
        "My questions\n\n" + CSV + "\n,\n",
        "My questions,\n,\n" + CSV.replace("question,answer", " question , answer"),
        CSV.replace("café", "question,answer\ncafé"),
    ],
)
def test_csv_as_people_save_it(tmp_path, content):
    assert read(tmp_path / "a.CSV", content) == ROWS
    assert read(tmp_path / "a.csv.gz", gzip.compress(content.encode())) == ROWS


def test_spaces_after_a_separator_are_text_unless_the_header_has_them(tmp_path):
    assert read(tmp_path / "a.csv", "a,b\nif x:,  pass\n") == [{"a": "if x:", "b": "  pass"}]
    assert read(tmp_path / "a.csv", 'a, b\n1, "2, 3"\n') == [{"a": "1", "b": "2, 3"}]


def test_each_source_can_have_its_own_split_and_stray_files_are_named(tmp_path, caplog):
    for name in ("train", "extra"):
        write_rows(tmp_path / f"{name}.jsonl", questions(name))
    assert load([str(tmp_path)] * 2, dataset_key=["extra", "train"])[0] == ["extra", "train"]
    assert "extra.jsonl, which are not read" in caplog.text


def test_a_single_column_keeps_its_punctuation(tmp_path):
    assert read(tmp_path / "a.csv", 'text\n"one, two"\nthree\n') == [{"text": "one, two"}, {"text": "three"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV + "one, two,3\n", "line 5: 3 cells, and the header has 2"),
        (CSV + "alone\n", "line 5: 1 cells"),
        (CSV + '"open,3\nx,y\n', "line 5: not valid CSV"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        (CSV.encode("cp1252"), "line 4: not UTF-8"),
        ("question,answer\n", "the file is empty"),
    ],
)
def test_a_broken_csv_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.csv", content)


@pytest.mark.parametrize("block", range(1, 24, 3))
def test_json_is_read_alike_wherever_a_block_ends(tmp_path, monkeypatch, block):
    monkeypatch.setattr(files, "_BLOCK", block)
    rows = [{"a": "x\N{GRINNING FACE}\\" * i, "b": [True, None, -1.5e-7, float("-inf")]} for i in range(9)]
    assert read(tmp_path / "a.json", json.dumps(rows, indent=1)) == rows
    assert read(tmp_path / "a.jsonl", "".join(json.dumps(row, indent=1) for row in rows)) == rows


def test_verl_s_and_skyrl_s_parquet_rows(tmp_path):
    for column in ("reward_model", "reward_spec"):
        row = {"data_source": "x", "prompt": [{"role": "user", "content": "q"}], column: {"ground_truth": "7"}}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
        (task,) = Loader(DataConfig(dataset_name=str(tmp_path / "a.parquet")), 0, Shapes.task).load()[0].table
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

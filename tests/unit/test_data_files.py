import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from nemo_rl.data.columns import find_answer, lookup
from nemo_rl.data.files import RawRow, read_file
from nemo_rl.data.parsing import find_messages
from nemo_rl.data.readers import arrow_rows, limits
from nemo_rl.data.readers.limits import MAX_DEPTH
from nemo_rl.errors import UserError

# Arrow would merge the tools' keys, refuse the mixed answers, round the id and parse the date.
ROWS = [
    {"question": "café\u2028\x85?", "answer": 1, "tools": [{"a": 1}], "id": 2**70},
    {"question": "2020-01-01", "answer": "two", "tools": [{"b": {"c": None}}]},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
USER = {"role": "user", "content": "Q"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
ASSISTANT = {"role": "assistant", "content": "A"}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_file(tmp_path / name))


def row(values):
    return RawRow(values, "a.jsonl, line 3")


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSONL", "a.ndjson", "a.json"])
@pytest.mark.parametrize("start", ["", "\ufeff", "\n \n"])
@pytest.mark.parametrize("separator", ["\n", "\r\n", "\r", "\n\t\n"])
def test_json_lines_are_read_as_written(tmp_path, name, start, separator):
    assert [row.values for row in read(tmp_path, name, start + separator.join(LINES))] == ROWS


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_is_read_as_written(tmp_path, indent):
    rows = read(tmp_path, "a.json", "\ufeff\n" + json.dumps(ROWS, indent=indent).replace("\n", "\r\n"))
    assert [row.values for row in rows] == ROWS
    assert rows[1].location.endswith("a.json, row 2")


def test_parquet_messages_lose_the_nulls_of_their_schema(tmp_path):
    chat = [USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "1"}]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [chat] * 1500}), tmp_path / "a.PARQUET")
    rows = list(read_file(tmp_path / "a.PARQUET"))
    assert rows[-1].location.endswith("row 1500")
    assert find_messages(rows[-1], None) == chat


BROKEN = [
    ("a.jsonl", '{}\r\n\r\n{"a": \r\n{}', "a.jsonl, line 3: not valid JSON"),
    ("a.jsonl", "{}\n[1]", "a.jsonl, line 2: a row must be an object"),
    ("a.jsonl", '{}\n{"a": "é"}'.encode("cp1252"), "a.jsonl, line 2: not UTF-8"),
    ("a.jsonl", "{}".encode("utf-16"), "a.jsonl, line 1: not UTF-8"),
    ("a.jsonl", '{}\n{"a": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "line 2: .* more than 100 levels"),
    ("a.jsonl", "{}\n" + "[" * 200 + "]" * 200, "line 2: a row must be an object"),
    ("a.jsonl", "{}\n" + "[" * 10**5 + "]" * 10**5, "line 2: .* more than 100 levels"),
    ("a.jsonl", '{"a": ' + "1" * 5000 + "}", "line 1: .*digits"),
    ("a.jsonl", "\ufeff\n", "a.jsonl: the file is empty"),
    ("a.json", "[]", "a.json: the file is empty"),
    ("a.json", "[\n{},\n{a}]", "a.json, line 3: not valid JSON"),
    ("a.json", '[\n{},\n{"é": 1}]'.encode("cp1252"), "a.json, line 3: not UTF-8"),
    ("a.json", "[{}, null]", "a.json, row 2: a row must be an object"),
    ("a.parquet", "{}", "a.parquet: not a readable Parquet file"),
    ("a.json", "[{}, [1]]", "a.json, row 2: a row must be an object"),
    ("a.json", "[{},\n{}\n{}]", "line 2: .*a comma is missing"),
    ("a.json", '[{},\n{"a": 1 "b": 2}]', "line 2: .*Expecting ',' delimiter"),
    ("a.json", '[{},\n{"a":\n"cut', "line 2: .*Unterminated string starting, seen on line 3"),
    ("a.json", "[{},\n{}", "a.json, line 2: not valid JSON"),
    ("a.json", "[{}]\n\n[{}]", "line 3: .*more after the list"),
    ("a.json", '[\n{"a": ' + "[" * 10**5, "a.json, line 2: .* more than 100 levels"),
    ("a.jsonl", "{},\n{}", "a.jsonl, line 1: not valid JSON"),
    ("a.jsonl", "{}".encode("utf-16-le"), "line 1: .*perhaps UTF-16"),
    ("a.json.gz", gzip.compress(json.dumps([{"a": n} for n in range(9999)]).encode())[:-99], "gz: cannot be read"),
    ("a.arrow", "{}", "a.arrow: not a readable Arrow file"),
    ("a.xlsx", "{}", "a.xlsx: not a readable Excel workbook"),
    ("a.xls", "{}", "a.xls: unknown kind of file"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="no such file"):
        list(read_file(tmp_path / "a.jsonl"))


LAYOUTS = {
    "lines": lambda rows: "\n".join(rows),
    "joined": lambda rows: "".join(rows),
    "joined with marks": lambda rows: "\ufeff".join(row.replace(", ", ",\n") for row in rows),
    "lines, then indented": lambda rows: "\n".join([rows[0], *(row.replace(", ", ",\n  ") for row in rows[1:])]),
    "list": lambda rows: "[" + ",".join(rows) + "]",
    "list with a last comma": lambda rows: "[\n" + ",\n".join(rows) + ",\n]\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_json_has_pythons_values_in_every_layout(tmp_path, layout):
    values = r'[NaN, -Infinity, 1e400, -0.0, 1E2, 0.1, 1180591620717411303424, "\ud83d", "\uDE00x", "\\ud", "\u0000"]'
    # Rows of many lengths, so that the parser's pieces end in every kind of place.
    texts = [f'{{"pad": "{"é}" * length}\N{GRINNING FACE}", "values": {values}}}' for length in range(0, 1200, 7)]
    rows = read(tmp_path, "a.json", LAYOUTS[layout](texts))
    assert ascii([row.values for row in rows]) == ascii([json.loads(text) for text in texts])


def test_objects_that_span_lines_know_their_line(tmp_path):
    rows = read(tmp_path, "a.json", '{}\n\n{\n"a": 1\n}\n\n{} {}\n{}')
    assert [row.location.rpartition(" ")[2] for row in rows] == ["1", "3", "7", "7", "8"]


def write_texts(path, texts):
    """Write rows with a column "text" in the format that the path's extension names."""
    rows = [{"text": text, "id": "1"} for text in texts]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        path.write_text("text,id\n" + "".join(f'"{text}",1\n' for text in texts))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("a.jsonl", "line 31"),
        ("a.json", "line 122"),
        ("a.csv", "line 32"),
        ("a.parquet", "row 31"),
        ("a.arrow", "row 31"),
    ],
)
def test_the_limit_is_on_a_row_and_not_on_its_file(tmp_path, monkeypatch, name, place):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 2**20)
    monkeypatch.setattr(arrow_rows, "_BATCH_BYTES", 2**18)
    small = ["x" * 50_000] * 30
    assert [row.values["text"] for row in read_file(write_texts(tmp_path / name, small))] == small
    with pytest.raises(UserError, match=f"{place}: the row is longer than the limit of 1 MiB"):
        list(read_file(write_texts(tmp_path / name, [*small, ("x" * 999 + "\n") * 1100])))


def peak_memory(path):
    """Return the most that Python holds while it reads a file's rows."""
    list(read_file(write_texts(path.with_stem("imports"), ["x"])))
    tracemalloc.start()
    try:
        for _ in read_file(path):
            pass
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "times"), [("a.jsonl", 3), ("a.json", 4), ("a.csv", 10)])
def test_a_large_row_takes_a_few_times_its_size(tmp_path, name, times):
    size = 4 * 10**6
    assert peak_memory(write_texts(tmp_path / name, ["word " * (size // 5)])) < times * size


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_file_is_not_held_whole(tmp_path, name):
    path = write_texts(tmp_path / name, ["word " * 10_000] * 120)
    assert peak_memory(path) < path.stat().st_size / 2


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"Question": "Q"}, [USER]),
        ({"prompt": None, "problem": "Q"}, [USER]),
        ({"instruction": "Q", "input": ""}, [USER]),
        ({"instruction": "Add.", "input": 0}, [{"role": "user", "content": "Add.\n\n0"}]),
        ({"messages": [USER, ASSISTANT, USER, ASSISTANT]}, [USER, ASSISTANT, USER]),
        ({"Messages": [{"Role": "User ", "Content": "Q"}]}, [USER]),
        ({"messages": [ASSISTANT]}, None),
        ({"question": " "}, None),
        ({"prompt": [{**USER, "content": ""}]}, None),
        ({"prompt": [{**USER, "content": None}]}, None),
        ({"text": "Q"}, None),
    ],
)
def test_the_prompt_is_found(values, expected):
    assert find_messages(row(values), None) == expected


@pytest.mark.parametrize(
    "prompt", [7, {"text": "Q"}, ["Q"], [{**USER, "content": 7}], [{**USER, "role": "narrator"}], "half \ud83d"]
)
def test_a_prompt_of_another_shape_is_refused(prompt):
    with pytest.raises(UserError, match="line 3, column 'prompt'"):
        find_messages(row({"prompt": prompt}), None)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"answer": 0, "solution": "x"}, 0),
        ({"ANSWER": "48 + 24 = 72\r\n#### 72\r\n"}, "72"),
        ({"answer": "#### -1,200"}, "-1200"),
        ({"answer": "#### 1,2"}, "1,2"),
        ({"solution": "#### Step 1\nAdd."}, "#### Step 1\nAdd."),
        ({"answer": float("nan"), "target": ["a", "b"]}, ["a", "b"]),
        ({"reward_model": {"ground_truth": "5"}}, "5"),
        ({"reward_model": "rule", "answer": ""}, None),
    ],
)
def test_the_answer_is_found(values, expected):
    assert find_answer(row(values), None) == expected


def test_a_named_column_wins_and_must_exist():
    example = row({"question": "no", "Question": "Q", "a.b": 1, "info": {"Gold": 2}})
    assert find_messages(example, "Question") == [USER]
    assert (lookup(example, "a.b"), find_answer(example, "info.gold")) == (1, 2)
    for find in (lookup, find_messages, find_answer):
        with pytest.raises(UserError, match=r"line 3: there is no column 'info\.x'.*'question'"):
            find(example, "info.x")

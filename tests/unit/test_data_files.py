import json

import pyarrow
import pyarrow.parquet
import pytest

from nemo_rl.data.columns import find_answer, lookup
from nemo_rl.data.files import MAX_DEPTH, MAX_LINE_BYTES, Row, read_file
from nemo_rl.data.shapes import find_messages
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
    return Row(values, "a.jsonl, line 3")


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
    ("a.jsonl", "{}\n" + "[" * 500 + "]" * 500, "line 2: a row must be an object"),
    ("a.jsonl", "{}\n" + "[" * 10**5 + "]" * 10**5, "line 2: .* more than 100 levels"),
    ("a.jsonl", '{"a": ' + "1" * 5000 + "}", "line 1: .*digits"),
    ("a.jsonl", "\ufeff\n", "a.jsonl: the file is empty"),
    ("a.json", "[]", "a.json: the file is empty"),
    ("a.json", "[\n{},\n{a}]", "a.json, line 3: not valid JSON"),
    ("a.json", '[\n{},\n{"é": 1}]'.encode("cp1252"), "a.json, line 3: not UTF-8"),
    ("a.json", "[{}, null]", "a.json, row 2: a row must be an object"),
    ("a.parquet", "{}", "a.parquet: not a readable Parquet file"),
    ("a.xlsx", "{}", "a.xlsx: unknown kind of file"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_a_missing_file_and_an_endless_line_are_refused(tmp_path):
    path = tmp_path / "a.jsonl"
    with pytest.raises(UserError, match="no such file"):
        list(read_file(path))
    path.write_bytes(b'{"a": "' + b"x" * MAX_LINE_BYTES)
    with pytest.raises(UserError, match="line 1: longer than the limit of 256 MiB"):
        list(read_file(path))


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
        ({"text": "Q"}, None),
    ],
)
def test_the_prompt_is_found(values, expected):
    assert find_messages(row(values), None) == expected


@pytest.mark.parametrize(
    "prompt", [7, {"text": "Q"}, ["Q"], [{**USER, "content": None}], [{**USER, "role": "narrator"}], "half \ud83d"]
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

"""CSV, TSV and Excel files: separators, titles, headers and quotes."""

import csv
import datetime
import gzip
import io
import random
import zipfile

import pytest

from nemo_rl.data import files
from nemo_rl.data.readers import xlsx_rows
from nemo_rl.data.sources import open_source
from nemo_rl.errors import UserError

ROWS = [{"question": 'say "a, b; c"\nnow', "answer": "1,5"}, {"question": "café", "answer": "007"}]
CSV = 'question,answer\n"say ""a, b; c""\nnow","1,5"\ncafé,007\n'


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [row.values for row in files.read_file(path)]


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


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("one_column.csv", "prompt\nls | wc\ncat a | sort\n", [{"prompt": "ls | wc"}, {"prompt": "cat a | sort"}]),
        ("a.csv", "prompt\ncat input | text\na; b\n", [{"prompt": "cat input | text"}, {"prompt": "a; b"}]),
        ("a.csv", "cmd\nls | wc\npwd\nid\n", [{"cmd": "ls | wc"}, {"cmd": "pwd"}, {"cmd": "id"}]),
        ("a.csv", "sep=,\ncmd\nls | wc\nps | head\n", [{"cmd": "ls | wc"}, {"cmd": "ps | head"}]),
        ("a.tsv", "prompt\nHello, you\nBye, you\n", [{"prompt": "Hello, you"}, {"prompt": "Bye, you"}]),
        ("a.csv", "My list\n\nprompt\nHello\n", [{"prompt": "Hello"}]),
        ("a.csv", "My list\nprompt\nls | wc\nps | id\n", [{"prompt": "ls | wc"}, {"prompt": "ps | id"}]),
        ("a.csv", "word\ncat\ntext\n", [{"word": "cat"}, {"word": "text"}]),
        ("a.csv", "Asked,Given\nquestion,answer\nx,1\n", [{"question": "x", "answer": "1"}]),
        ("pandas_index.csv", ",prompt\n0,Hello\n1,Bye\n", [{"prompt": "Hello"}, {"prompt": "Bye"}]),
        ("a.csv", ",q\n7,Hello\n3,Bye\n", [{"q": "Hello"}, {"q": "Bye"}]),
        ("a.csv", ",prompt\nfirst,Hello\n", [{"prompt": "Hello"}]),
        ("a.csv", ",q,a\n0,Hello,1\n", [{"q": "Hello", "a": "1"}]),
        ("a.csv", "Quiz\nquestion,answer\nx,1\n", [{"question": "x", "answer": "1"}]),
        ("a.csv", "Prompt\nquestion;answer\nx;1\n", [{"question": "x", "answer": "1"}]),
        ("a.csv", "Quiz, week 1\n\nquestion,answer\nx,1\n", [{"question": "x", "answer": "1"}]),
        ("a.csv", "Quiz\n\nq;a\nx;1,5\n", [{"q": "x", "a": "1,5"}]),
        ("a.csv", "q,kind\nWhy?,question\n", [{"q": "Why?", "kind": "question"}]),
        ("a.csv", "q,a\nx,1\n\ufeffq,a\ny,2\n", [{"q": "x", "a": "1"}, {"q": "y", "a": "2"}]),
        (
            "quoted_title.tsv",
            'question\tanswer\n"Hamlet" is by whom?\tShakespeare\n',
            [{"question": '"Hamlet" is by whom?', "answer": "Shakespeare"}],
        ),
        ("a.tsv", 'q\ta\n"open\t1\nnext\t2\n', [{"q": '"open', "a": "1"}, {"q": "next", "a": "2"}]),
        ("a.tsv", 'q\ta\nf\t"def f():\n\treturn 1"\n', [{"q": "f", "a": "def f():\n\treturn 1"}]),
        ("a.tsv", '"q"\t"a"\n"x\t1\ny"\t2\n', [{"q": "x\t1\ny", "a": "2"}]),
    ],
)
def test_a_table_is_read_as_written(tmp_path, name, content, expected):
    assert read(tmp_path / name, content) == expected


STRAY_QUOTE = (
    'question\tanswer\n"To be or not to be - who wrote it?\tShakespeare\nWhat is 2+2?\t4\n'
    'Convert to cm: 12"\t30.48\nlast\t1\n'
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("stray_quote.tsv", STRAY_QUOTE, "line 2: a double quote opens a cell that ends on a later line"),
        ("a.csv", STRAY_QUOTE.replace("\t", ","), "line 2: a double quote opens a cell"),
        ("a.csv", 'q,a\n"Hamlet" is by whom?,x\n', "line 2: not valid CSV.*starts with a double quote"),
        ("a.tsv", 'q\ta\n"say ""hi"""\t1\n"Hamlet" is\t2\n', "line 3: not valid CSV"),
        ("a.csv", "cmd\nls | wc\nps | head\n", "line 1: it is not clear whether 'cmd' is the header, or a title"),
        ("a.csv", "a,b;c\n1,2;3\n", "not clear whether ',' or ';' separates the columns"),
        ("a.csv", "prompt\nHello, you\nBye, you\n", "line 2: 2 cells, and the header has 1"),
        ("a.csv", "question,answer\nHi, you,1\nBye, you,2\n", "line 2: 3 cells, and the header has 2"),
        ("a.csv", "Which of these is red?,sky,rose,B\nAnd green?,sea,grass,B\n", "line 1: .*no header"),
        ("a.tsv", "What is 2 + 2?\t4\nWhat is 2 + 3?\t5\n", "line 1: .*no header"),
        ("a.tsv", "q\ta\nx\t1\n".encode("utf-16"), 'UTF-16, which Excel calls "Unicode text"'),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("header", [["prompt"], ["question", "answer"], ["q", "a", "id"]])
def test_what_a_csv_writer_wrote_is_read_back(tmp_path, separator, header):
    generator = random.Random(0)
    pieces = ["word", "text", " ", ",", ";", "|", "\t", '"', "\n", "12"]
    if len(header) == 1:  # nothing in one column shows a separator but the extension
        separator = "\t" if separator == "\t" else ","
    for _ in range(30):
        rows = [{name: "".join(generator.choices(pieces, k=5)) + "." for name in header} for _ in range(8)]
        text = io.StringIO()
        writer = csv.DictWriter(text, header, delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
        assert read(tmp_path / ("a.tsv" if separator == "\t" else "a.csv"), text.getvalue()) == rows


def workbook_of(**sheets):
    import openpyxl

    workbook = openpyxl.Workbook()  # its first sheet stays empty
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return workbook


def saved(workbook, **replacements):
    """Return a workbook's bytes, with pairs of old and new text replaced in its XML."""
    plain, edited = io.BytesIO(), io.BytesIO()
    workbook.save(plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            xml = source.read(name).decode().replace(" />", "/>").replace("<v></v>", "<v/>")
            for old, new in replacements.values():
                xml = xml.replace(old, new)
            target.writestr(name, xml)
    return edited.getvalue()


def test_a_workbook_gives_its_cells_as_text(tmp_path):
    cells = {
        "4": 4,
        "0.3": 0.1 + 0.2,
        "25%": 0.25,
        "007": 7,
        "2024-02-01": datetime.date(2024, 2, 1),
        "2024-02-01 09:30:00": datetime.datetime(2024, 2, 1, 9, 30),
        "FALSE": False,
        "a\nb": "a_x000D_\nb",
        "": None,
    }
    rows = [["My quiz"], [], [None, "q", " a "], [], *([None, "x", value] for value in cells.values())]
    workbook = workbook_of(quiz=rows, notes=[["unseen"]])
    workbook["quiz"]["C7"].number_format = "0%"
    workbook["quiz"]["C8"].number_format = "000"
    workbook["notes"].sheet_state = "hidden"
    content = saved(workbook, wrong_size=('ref="A1:C13"', 'ref="A1:A1"'))
    assert read(tmp_path / "a.xlsx", content) == [{"q": "x", "a": text} for text in cells]
    assert next(files.read_file(tmp_path / "a.xlsx")).location.endswith("a.xlsx, sheet 'quiz', row 5")


def test_a_formula_gives_its_saved_result_or_is_refused(tmp_path):
    workbook = workbook_of(quiz=[["question", "answer"], ["x", "=2+2"]])
    assert read(tmp_path / "a.xlsx", saved(workbook, result=("<v/>", "<v>4</v>"))) == [{"question": "x", "answer": "4"}]
    for content in (saved(workbook), saved(workbook, placeholder=("<v/>", "<v>0</v>"))):
        with pytest.raises(UserError, match="row 2, column 'answer': the cell's formula has no saved result"):
            read(tmp_path / "a.xlsx", content)
    calculated = saved(workbook, result=("<v/>", "<v>0</v>"), flag=('fullCalcOnLoad="1"', ""))
    assert read(tmp_path / "a.xlsx", calculated) == [{"question": "x", "answer": "0"}]
    with pytest.raises(UserError, match="row 2, column 'answer': the cell holds the error #DIV/0!"):
        read(tmp_path / "a.xlsx", saved(workbook_of(quiz=[["question", "answer"], ["x", "#DIV/0!"]])))


def test_several_sheets_are_splits(tmp_path):
    content = saved(workbook_of(Training=[["question"], ["a"]], Test=[["question"], ["b"]]))
    with pytest.raises(UserError, match=r"not clear which of the sheets \['Training', 'Test'\]"):
        read(tmp_path / "a.xlsx", content)
    splits = open_source(str(tmp_path / "a.xlsx")).splits
    assert {split: [row.values["question"] for row in rows] for split, rows in splits.items()} == {
        "train": ["a"],
        "test": ["b"],
    }


def test_a_workbook_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx_rows, "MAX_UNPACKED_BYTES", 2**20)
    content = saved(workbook_of(quiz=[["question"], ["BOMB"]]), bomb=("BOMB", "x" * 2**21))
    assert len(content) < 2**14
    with pytest.raises(UserError, match="unpacks to 2 MiB, and the limit is 1 MiB"):
        read(tmp_path / "a.xlsx", content)


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        ("question,answer\n(text),[kg]\na,1\nb,2\n", "line 2: This row is left out, because it holds the units"),
        ("question,answer\n,-\na,1\nb,2\n", "line 2: This row is left out, because it holds the units"),
        ("question,answer\na,1\nb,2\nTotal,3\n\n", "line 4: This row is left out, because it holds the totals"),
        ("question,,answer\na,,1\nb,note,2\n", "line 3: Column 2 has text, and is not read"),
    ],
)
def test_what_is_no_data_is_left_out_with_a_notice(tmp_path, caplog, content, notice):
    assert read(tmp_path / "a.csv", content) == [{"question": "a", "answer": "1"}, {"question": "b", "answer": "2"}]
    (message,) = caplog.messages
    assert notice in message


def test_rows_that_only_resemble_units_or_totals_are_kept(tmp_path, caplog):
    rows = read(tmp_path / "a.csv", ",q,a\n0,[1],-\n1,(x),(y)\n2,sum,3\n3,total,Summe\n")
    assert [row["q"] for row in rows] == ["[1]", "(x)", "sum", "total"]
    assert not caplog.messages


def test_two_rows_that_could_each_be_the_header_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"line 1: it is not clear whether \['Input', 'Output'\] or"):
        read(tmp_path / "a.csv", "Input,Output\nquestion,answer\na,1\n")


def test_quotes_in_a_single_column_and_around_thousands(tmp_path):
    assert read(tmp_path / "a.tsv", 'prompt\n"Hamlet" is by whom?\n') == [{"prompt": '"Hamlet" is by whom?'}]
    assert read(tmp_path / "a.tsv", 'prompt\n"a\nb"\n') == [{"prompt": "a\nb"}]
    assert read(tmp_path / "a.csv", 'q,a\nSum?,"It is\n#### 1,000"\n') == [{"q": "Sum?", "a": "It is\n#### 1,000"}]

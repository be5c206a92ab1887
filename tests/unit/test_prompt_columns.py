"""What a row's columns become: the prompt, the answer and the reply to train on."""

import json

import pytest

from nemo_rl.config.data import DataConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.errors import UserError

ROCK = "Which is a rock?"
LISTED = f"{ROCK}\n\nA. oak\nB. granite"
CHOICES = ["oak", "granite"]


def say(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def read(tmp_path):
    def read(*rows, shape=RowParser.task, **options):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return list(Loader(DataConfig(dataset_name=str(path), **options), 0, shape).load()[0].table)

    return read


def texts(chat):
    return [message["content"] for message in chat.messages]


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        (
            {"question": ROCK, "choices": ["oak", "granite NEEDED"], "answer": 1},
            [f"{ROCK}\n\nA. oak\nB. granite NEEDED"],
            "B",
        ),
        (
            {"question": ROCK, "options": "A) oak B) granite NEEDED", "Answer": "B"},
            [f"{ROCK}\n\nA) oak B) granite NEEDED"],
            "B",
        ),
        (
            {"Body": "Kim has 4 plums NEEDED and eats 1.", "Question": "How many are left?", "Answer": 3},
            ["Kim has 4 plums NEEDED and eats 1.\n\nHow many are left?"],
            3,
        ),
        (
            {"context": "CREATE TABLE NEEDED (a INT)", "question": "How many rows?", "answer": "SELECT 1"},
            ["CREATE TABLE NEEDED (a INT)\n\nHow many rows?"],
            "SELECT 1",
        ),
        (
            {"history": [["My name is NEEDED.", "Hello."]], "query": "What is my name?", "response": "You told me."},
            ["My name is NEEDED.", "Hello.", "What is my name?"],
            "You told me.",
        ),
        ({"prompt": "Translate.", "input": "NEEDED", "output": "Fini"}, ["Translate.\n\nNEEDED"], "Fini"),
        ({"passage": "It is.", "question": "Is it?", "answer": True}, ["It is.\n\nIs it?"], True),
        (
            {
                "context": "In Oslo.",
                "question": "Where?",
                "answers": {"text": ["Oslo", "Oslo"], "answer_start": [3, 3]},
            },
            ["In Oslo.\n\nWhere?"],
            "Oslo",
        ),
    ],
)
def test_every_algorithm_gets_the_whole_prompt(read, row, prompt, answer):
    (task,) = read(row)
    assert (texts(task), task.answer, task.row) == (prompt, answer, row)

    (chat,) = read(row, shape=RowParser.demonstration)[0].alternatives
    assert texts(chat) == [*prompt, str(answer)]
    assert chat.turns == [len(prompt)]

    chosen, rejected = read(row | {"chosen": "x", "rejected": "y"}, shape=RowParser.pair)[0].alternatives
    assert (texts(chosen), texts(rejected)) == ([*prompt, "x"], [*prompt, "y"])


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": {"text": CHOICES, "label": ["A", "B"]}, "answerKey": "B"},
        {"choices": {"text": CHOICES, "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": {"text": CHOICES, "label": [0, 1]}, "answer": 1},
        {"choices": [{"text": "oak", "is_right": False}, {"text": "granite", "is_right": True}], "gold": 1},
        {"question": {"stem": ROCK, "choices": [{"label": "A", "text": "oak"}, {"label": "B", "text": "granite"}]}}
        | {"answerKey": "B"},
        {"options": {"A": "oak", "B": "granite", "C": None}, "label": "B", "answer": None},
        {"options": ["A)oak", "B)granite"], "correct": "B", "rationale": "Granite is."},
        {"options": ["(1) oak", "(2) granite"], "answer": 2},
        {"options": "oak\ngranite", "answer": 1},
        {"A": "oak", "B": "granite", "C": "", "answer": "B"},
        {"option_a": "oak", "option_b": "granite", "correct_option": "B"},
        {"opa": "oak", "opb": "granite", "cop": 1.0, "exp": "Granite is."},
        {"question": None, "ctx": ROCK, "ending0": "oak", "ending1": "granite", "label": "1"},
        {"answers": CHOICES, "label": 1},
        {"choices": '["oak", "granite"]', "answer": "1"},
        {"choices": "['oak', 'granite']", "answer": "1"},
        {"choices": "['oak'\n 'granite']", "answer": "1"},
        {"choices": "{'text': array(['oak', 'granite'],\n dtype=object), 'label': array(['A', 'B'], dtype=object)}"}
        | {"answerKey": "B"},
        {"question": [say("user", ROCK)], "choices": CHOICES, "answer": 1},
        {"question": LISTED, "choices": CHOICES, "answer": 1},
        {"question": LISTED, "choices": ["A", "B"], "answer": 1},
    ],
)
def test_choices_in_any_form(read, columns):
    row = {"question": ROCK} | columns
    (task,) = read(row)
    assert (texts(task), task.answer) == ([LISTED], "B")
    assert texts(read(row, shape=RowParser.demonstration)[0].alternatives[0]) == [LISTED, "B"]


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"question": "Rock? 1) oak 2) granite", "choices": CHOICES, "answer": 0}, "Rock? 1) oak 2) granite", "1"),
        ({"question": "oak or granite?", "choices": CHOICES, "answer": "oak"}, "oak or granite?", "oak"),
        (
            {"question": "oak or granite?", "choices": CHOICES, "answer": 0},
            "oak or granite?\n\nA. oak\nB. granite",
            "A",
        ),
        ({"prompt": "Read: It  rains.\nWhy?", "context": "It rains.", "answer": "x"}, "Read: It  rains.\nWhy?", "x"),
        ({"prompt": "Spell category.", "input": "cat", "answer": "x"}, "Spell category.\n\ncat", "x"),
        ({"question": "Why?", "input": "It rains. Why?", "answer": "x"}, "It rains. Why?", "x"),
        ({"question": "Why?", "input": "Q: Why? A: Clouds", "answer": "Clouds"}, "Why?", "Clouds"),
        ({"prompt": "Write a story.", "story": "Once."}, "Write a story.", None),
        ({"prompt": "Write a story.", "story": "Once.", "response": "Once."}, "Write a story.", "Once."),
        ({"query": "Who?", "history": [["Who?", "Me."]], "response": "Me."}, "Who?", "Me."),
        ({"question": "Add a and b.", "a": 1, "b": 2, "answer": 3}, "Add a and b.", 3),
        ({"question": "Why?", "options": {"temperature": 1, "top_p": 1}, "answer": 1}, "Why?", 1),
        ({"question": "Who?", "context": [{"title": "T", "text": "Al.", "answer": "LEAK"}]}, "T\nAl.\n\nWho?", None),
        ({"question": "Who?", "context": {"title": ["T"], "sentences": [["a.", " b."]]}}, "T\na. b.\n\nWho?", None),
        ({"question": "Who?", "answers": [{"text": "Al", "votes": -3}]}, "Who?", None),
        ({"question": "Who?", "answers": {"text": ["Al", "Albert"]}}, "Who?", ["Al", "Albert"]),
        ({"instruction": "Sort b a.", "input": "b a", "output": "a b"}, "Sort b a.\n\nb a", "a b"),
    ],
)
def test_nothing_is_written_twice_or_given_away(read, row, prompt, answer):
    (task,) = read(row)
    assert (texts(task), task.answer) == ([prompt], answer)


def test_a_named_or_ignored_column_does_not_join(read, caplog):
    row = {"question": "Why?", "context": "Clouds."}
    assert texts(read(row, answer_key="context")[0]) == ["Why?"]
    (task,) = read(row, ignore_columns=["Context", "contxt"])
    assert (texts(task), task.row) == (["Why?"], row)
    assert caplog.messages == ["data.ignore_columns names contxt, which no row has."]


def numbered(choices, *answers):
    return [{"question": f"q{index}", "choices": choices, "answer": answer} for index, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("rows", "options", "answers"),
    [
        (numbered(["x", "y", "z"], 1, 2, 0), {}, ["B", "C", "A"]),
        (numbered(["x", "y", "z"], 1, 2, 3), {}, ["A", "B", "C"]),
        (numbered(["2", "1", "7"], 1, 2, 0), {}, ["B", "C", "A"]),
        (numbered(["2", "1", "7 cm"], 1, 2, 7), {}, [1, 2, 7]),
        (numbered(["2", "1", "none"], "1", "none"), {}, ["1", "none"]),
        (numbered(["2", "1", "7"], 1, 2), {"choice_answer": "index_from_1"}, ["A", "B"]),
        (numbered(["2", "1", "7"], 1, 2), {"choice_answer": "value"}, [1, 2]),
    ],
)
def test_all_rows_decide_what_a_number_means(read, caplog, rows, options, answers):
    assert [task.answer for task in read(*rows, **options)] == answers
    assert not caplog.messages


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (numbered(["2", "1", "7"], 1, 2), {}, "could be an index from 0 or an index from 1 or a choice's own value"),
        (numbered(["x", "y"], 0, 2), {}, r"line 2.* is not an index from 0; .*line 1.* is not an index from 1"),
        (numbered(["x", "y"], 1, 0), {"choice_answer": "index_from_1"}, "line 2.*0 is not an index from 1"),
    ],
)
def test_a_number_of_unclear_meaning_is_refused(read, rows, options, message):
    with pytest.raises(UserError, match=f"{message}.*data.choice_answer"):
        read(*rows, **options)


def test_a_few_validation_rows_are_counted_as_the_training_rows_are(tmp_path, caplog):
    for name, rows in (("a.jsonl", numbered(["x", "y"], 2)), ("b.jsonl", numbered(["u", "v"], 1))):
        (tmp_path / name).write_text(json.dumps(rows[0]))
    config = DataConfig(dataset_name=str(tmp_path / "a.jsonl"), val_dataset_name=str(tmp_path / "b.jsonl"))
    assert [rows.table[0].answer for rows in Loader(config, 0, RowParser.task).load()] == ["B", "A"]
    (warning,) = caplog.messages
    assert "b.jsonl" in warning and "data.choice_answer" in warning


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{Topic}: {prompt}", "{prompt}: Hills.\n\nWhy {topic}?\n\nA. oak\nB. granite"),
        ("{prompt}\n{choices}\nSee: {context}", "Why {topic}?\nA. oak\nB. granite\nSee: Hills."),
        ("{info.year} {given numbers} {question}", "Hills.\n\n1999 [1, 2] Why {topic}?\n\nA. oak\nB. granite"),
        (
            r'{context}{choices} \boxed{} \boxed{answer} \frac{a}{b} x^{n} {"a": {"b": 1}} {{answer}} \text{prompt}',
            "Hills.A. oak\nB. granite"
            r' \boxed{} \boxed{answer} \frac{a}{b} x^{n} {"a": {"b": 1}} {answer} \textWhy {topic}?',
        ),
    ],
)
def test_a_template_places_columns(read, template, prompt):
    row = {"question": "Why {topic}?", "topic": "{prompt}", "context": "Hills.", "choices": CHOICES, "answer": 0}
    (task,) = read(row | {"info": {"year": 1999}, "given numbers": [1, 2]}, prompt_template=template)
    assert (texts(task), task.answer) == ([prompt], "A")


def test_a_template_s_columns_go_with_the_question_and_not_the_history(read):
    row = {"query": "q", "history": [["h", "a"]], "topic": "t"}
    assert texts(read(row, prompt_template="{topic} {prompt}")[0]) == ["h", "a", "t q"]


def test_mistakes_in_a_template_are_named(read):
    row = {"question": "Why?", "context": "Hills.", "answer": "Rain"}
    with pytest.raises(UserError, match=r"line 1: data.prompt_template names \{contxt\}.*'context'"):
        read(row, prompt_template="{contxt} {prompt}")
    for shape in (RowParser.task, RowParser.demonstration):
        with pytest.raises(UserError, match=r"would show the model.*write \{\{answer\}\}"):
            read(row, shape=shape, prompt_template="{prompt} End with 'Answer: {answer}'.")
    assert texts(read(row, prompt_template="Say {answer}.", answer_key="answer")[0]) == ["Hills.\n\nSay Rain."]


def test_unused_text_columns_are_listed(read, caplog):
    row = {"id": "a1", "year": "1999", "question": "Why?", "problem": "Why?", "context": "c", "answer": "x"}
    rows = [row | {"hint": "Look up."}, row | {"notes": ["Wet."], "system": "s"}]
    read(*rows)
    read(*rows, shape=RowParser.demonstration, prompt_template="{prompt}!")
    of_tasks, of_examples = caplog.messages
    assert "a reward or an environment can read them: hint, notes. data.prompt_template" in of_tasks
    assert "are not used: hint, notes." in of_examples


UNWANTED = [say("user", "2+2?"), say("assistant", "UNWANTED")]
WANTED = {"prompt": "2+2?", "completion": "4", "label": True, "mark": 1}


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": UNWANTED, "label": False}, {}),
        ({"prompt": "2+2?", "completion": "UNWANTED", "label": "False"}, {}),
        ({"prompt": UNWANTED[:1], "completion": UNWANTED[1:], "label": False}, {}),
        ({"instruction": "2+2?", "output": "UNWANTED", "kto_tag": 0}, {}),
        ({"input": "2+2?", "output": "UNWANTED", "mark": 0}, {"label_key": "mark"}),
    ],
)
def test_a_reply_marked_as_bad_is_neither_trained_nor_paid(read, caplog, row, options):
    (example,) = read(row, WANTED, shape=RowParser.demonstration, **options)
    assert texts(example.alternatives[0]) == ["2+2?", "4"]
    assert "Dropped 1 of 2 rows because the column" in caplog.text
    assert [task.answer for task in read(row, WANTED, **options)] == [None, "4"]


def test_a_label_may_be_a_class_or_an_answer(read):
    def replies(*pairs, **options):
        rows = [{"prompt": f"q{i}", "response": reply, "label": label} for i, (reply, label) in enumerate(pairs)]
        return [texts(example.alternatives[0])[-1] for example in read(*rows, shape=RowParser.demonstration, **options)]

    assert replies(("no", 0), ("yes", 1), ("no", 0)) == ["no", "yes", "no"]
    assert replies(("a", 0), ("b", 1), ("c", 2)) == ["a", "b", "c"]
    assert replies(("a", False), response_key="label") == ["False"]
    unclear = [("a", 0), ("b", 1), ("c", 0)]
    with pytest.raises(UserError, match=r"line 1, column 'label'.*data.label_key=label"):
        replies(*unclear)
    assert replies(*unclear, label_key="label") == ["b"]
    assert replies(*unclear, ignore_columns=["label"]) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"premise": "P."}, f"P.\n\n{ROCK}"),
        ({"context": {"name": "Kim", "age": 4}}, f'{{"name": "Kim", "age": 4}}\n\n{ROCK}'),
        ({"table": [["name", "age"], ["Kim", 4]]}, f"name | age\nKim | 4\n\n{ROCK}"),
        ({"table": {"header": ["name", "age"], "rows": [["Kim", None]]}}, f"name | age\nKim | \n\n{ROCK}"),
        ({"options": {"(A)": "oak", "(B)": "granite"}}, LISTED),
        ({"options": {"option_a": "oak", "option_b": "granite"}}, LISTED),
        ({"answer0": "oak", "answer1": "granite", "label": 1}, LISTED),
        ({"question": None, "instruction": "Sort.", "context": [{"text": "b a", "is_gold": True}]}, "Sort.\n\nb a"),
        # These would give the reply away, or are no choices.
        ({"context": [{"snippet": "granite", "is_gold": True}]}, ROCK),
        ({"paragraph": "Granite is.", "response": "Granite is."}, ROCK),
        ({"choices": [{"text": text, "finish_reason": "stop"} for text in CHOICES]}, ROCK),
        ({"answer_a": "oak", "answer_b": "granite", "winner": "b"}, ROCK),
        ({"answer_a": "oak", "answer_b": "granite", "chosen": "granite", "label": 1}, ROCK),
        ({"A": "3", "B": "4", "answer": "7"}, ROCK),
    ],
)
def test_which_objects_and_series_of_columns_join_the_prompt(read, columns, prompt):
    assert texts(read({"question": ROCK, **columns})[0]) == [prompt]


@pytest.mark.parametrize("history", [[{"user": "a", "assistant": "b"}], [{"Q": 0, "query": "a", "answer": "b"}, []]])
def test_a_history_may_hold_an_object_for_each_exchange(read, history):
    assert texts(read({"question": ROCK, "history": history})[0]) == ["a", "b", ROCK]


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ({"gold": [0]}, "A"),
        ({"label": ["A", "C"]}, "A, C"),
        ({"answer": [0, 2]}, "A, C"),
        ({"label": [0, 1, 0]}, "B"),
        ({"Correct Answer": 0}, "A"),
    ],
)
def test_indices_in_a_list_or_a_mask_become_letters(read, columns, answer):
    row = {"question": ROCK, "choices": [*CHOICES, "slate"], **columns}
    assert read(row)[0].answer == answer
    assert texts(read(row, shape=RowParser.demonstration)[0].alternatives[0])[-1] == answer


def test_a_label_of_minus_one_beside_choices_is_no_answer(read):
    assert read({"question": ROCK, "choices": CHOICES, "label": -1})[0].answer is None


def test_an_index_into_choices_that_cannot_be_told_apart_is_refused(read):
    with pytest.raises(UserError, match="not clear where each choice ends"):
        read({"question": ROCK, "choices": "oak, granite", "answer": 1})
    assert read({"question": "1 + 3?", "choices": "2, 4", "answer": 4})[0].answer == 4


def test_a_letter_as_the_answer_is_a_letter_that_the_prompt_shows(read):
    (task,) = read({"question": "Rock? 1) oak 2) granite", "choices": CHOICES, "answer": "B"})
    assert texts(task)[0].endswith("B. granite")


@pytest.mark.parametrize(("bad", "good"), [(-1, 1), ("bad", "good"), ("Incorrect", "Correct"), ("rejected", "chosen")])
def test_other_labels_of_a_bad_reply(read, bad, good):
    rows = [{"prompt": "q", "response": "UNWANTED", "label": bad}, {"prompt": "q", "response": "4", "label": good}]
    options = {}
    if bad != "rejected":  # the others may be classes
        with pytest.raises(UserError, match="may mark a reply"):
            read(*rows, shape=RowParser.demonstration)
        options = {"label_key": "label"}
    assert [texts(row.alternatives[0]) for row in read(*rows, shape=RowParser.demonstration, **options)] == [["q", "4"]]


def test_a_phrase_in_a_templates_braces_is_text_unless_it_is_nearly_a_column(read):
    row = {"question": ROCK, "school subject": "geology"}
    (task,) = read(row, prompt_template="{prompt} {school subject}: {your answer here}")
    assert texts(task) == [f"{ROCK} geology: {{your answer here}}"]
    with pytest.raises(UserError, match="no such column"):
        read(row, prompt_template="{prompt} {school subjet}")

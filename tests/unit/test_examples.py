"""From rows of every shape to the tokens that are trained."""

import json
import re
from itertools import groupby

import pytest

from nemo_rl import UserError
from nemo_rl.config.data import DataConfig
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.data.template import Template
from tests.support.chats import byte_tokenizer
from tests.support.models import TEMPLATE, tiny_tokenizer
from tests.support.runs import say, write_rows

Q, A, B, S = say("user", "q"), say("assistant", "x"), say("assistant", "y"), say("system", "s")
ONE_TURN = "<bos><user>q<eos><assistant>[x<eos>]"
TWO_TURNS = ONE_TURN + "<user>q<eos><assistant>[y<eos>]"
LAST_TURN = "<bos><user>q<eos><assistant>x<eos><user>q<eos><assistant>[y<eos>]"
FORGETS = TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('=')[-1] }}")


@pytest.fixture
def marked(tmp_path):
    """A function from rows to their sequences as text, with what is trained in brackets."""

    def encode(*rows, shape=RowParser.demonstration, target="all", tokenizer=None, limit=10**4, **options):
        tokenizer = tokenizer or tiny_tokenizer()
        config = DataConfig(dataset_name=str(write_rows(tmp_path / "a.jsonl", rows)), **options)
        table = Encoder(Template(tokenizer), config, limit, target).encode(
            Loader(config, 0, shape).load()[0].table, "k"
        )
        texts = []
        for _, tokens, trained in (sequence for row in table[1] for sequence in row):
            runs = groupby(zip(tokens, trained, strict=True), lambda pair: pair[1])
            texts.append(
                "".join(("[{}]" if on else "{}").format(tokenizer.decode([t for t, _ in run])) for on, run in runs)
            )
        return texts

    return encode


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [Q, A, Q, B]}, TWO_TURNS),
        ({"prompt": "q", "messages": [Q, A, Q, B, Q]}, TWO_TURNS),
        ({"messages": [Q, A | {"weight": 0}, Q, B]}, LAST_TURN),
        ({"messages": json.dumps([Q, A])}, ONE_TURN),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "x"}]}, ONE_TURN),
        ({"Instruction": "q", "Input": "", "Output": "x"}, ONE_TURN),
        ({"instruction": "q", "output": "y", "history": [["q", "x"]]}, LAST_TURN),
        ({"instruction": "q", "output": "x", "system": "s"}, ONE_TURN.replace("<bos>", "<bos><system>s<eos>")),
        ({"prompt": "q", "completion": "x"}, ONE_TURN),
        ({"messages": repr([Q, A])}, ONE_TURN),
        ({"messages": [say("developer", "s"), Q, A]}, ONE_TURN.replace("<bos>", "<bos><system>s<eos>")),
        ({"instruction": "q", "context": "c", "response": "x"}, ONE_TURN.replace("q", "q<unk><unk>c")),
        ({"prompt": [Q, A, Q], "completion": [B]}, LAST_TURN),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}, ONE_TURN),
        ({"prompt": [Q], "reward_model": {"ground_truth": "1"}, "extra_info": {"answer": "x"}}, ONE_TURN),
        ({"input": "q", "target": 14.0}, ONE_TURN.replace("x", "14")),
        ({"text": "so it is"}, "<bos>[so it is<eos>]"),
    ],
)
def test_a_demonstration_in_any_shape(marked, row, expected):
    assert marked(row) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "x", "rejected": "y"},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"chosen": "\n\nHuman: q\n\nAssistant: x", "rejected": "\n\nHuman: q\n\nAssistant: y"},
        {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "x"}, "rejected": B},
        {"instruction": "q", "input": "", "chosen": "x", "rejected": "y"},
    ],
)
def test_a_pair_in_any_shape(marked, row):
    assert marked(row, shape=RowParser.pair) == [ONE_TURN, ONE_TURN.replace("x", "y")]


def test_what_a_pair_shares_is_not_trained(marked):
    assert marked({"chosen": [Q, A, Q, B], "rejected": [Q, A, Q, A]}, shape=RowParser.pair)[0] == LAST_TURN
    assert marked({"chosen": "it is so", "rejected": "it is sad"}, shape=RowParser.pair) == [
        "<bos>it is[ so<eos>]",
        "<bos>it is[ sad<eos>]",
    ]


def test_named_columns_and_options(marked):
    assert marked({"a": "q", "b": {"c": "x"}, "output": "no"}, prompt_key="a", response_key="b.c") == [ONE_TURN]
    assert (
        marked({"p": "q", "w": "x", "l": "y"}, shape=RowParser.pair, prompt_key="p", chosen_key="w", rejected_key="l")[
            0
        ]
        == ONE_TURN
    )
    assert marked({"body": "so", "prompt": "q"}, text_key="body", tokenization={"add_special_tokens": False}) == [
        "s[o]"
    ]
    assert marked({"messages": [Q, A, Q, B]}, target="last") == [LAST_TURN]


def test_empty_and_refused_rows_are_dropped_and_counted(marked, caplog):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% if messages[0].content == 'no' %}{{ raise_exception('never') }}{% endif %}" + TEMPLATE
    rows = [{"instruction": q, "output": x, "text": "so"} for q, x in [("q", "x"), ("q", " "), ("no", "x")]]
    assert marked(*rows, tokenizer=tokenizer) == [ONE_TURN]
    assert re.search(r"Dropped 1 of 3 rows because the prompt or the response is empty.*line 2", caplog.text)
    assert re.search(r"Dropped 1 of 2 rows that the chat template refuses: never.*line 3", caplog.text)


def test_reasoning_is_trained_although_the_template_hides_it(marked):
    tokenizer = byte_tokenizer(
        TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]").replace(
            "%}<assistant>", "%}<assistant><think>\n"
        )
    )
    row = {"prompt": "q", "response": "<think>hm</think>x"}
    assert marked(row, tokenizer=tokenizer) == ["<bos><user>q<eos><assistant><think>\n[hm</think>x<eos>]"]


def test_every_algorithm_holds_out_the_same_rows_and_a_task_s_answer_is_its_own_reply(tmp_path):
    rows = [{"prompt": f"q{i}", "messages": [say("user", f"q{i}"), A, Q, B]} for i in range(40)]
    config = DataConfig(dataset_name=str(write_rows(tmp_path / "a.jsonl", rows)), val_fraction=0.2)
    examples = Loader(config, 0, RowParser.demonstration).load()[1].table
    tasks = Loader(config.model_copy(update={"system_prompt": "s"}), 0, RowParser.task).load()[1].table
    assert [example.location for example in examples] == [task.location for task in tasks]
    assert [task.answer for task in tasks] == ["x"] * 8


def test_each_turn_has_the_context_that_it_would_have_at_inference(marked):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = FORGETS
    assert marked({"messages": [Q, say("assistant", "hm=x"), Q, B]}, tokenizer=tokenizer) == [
        "<bos><user>q<eos><assistant>[hm=x<eos>]",
        LAST_TURN,
    ]


def test_a_token_never_spans_prompt_and_reply_and_a_reply_always_ends(marked):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert marked({"prompt": "a", "response": "b"}, tokenizer=tokenizer) == ["a[b<eos>]"]  # `ab` is a token


def test_long_rows_are_cut_or_dropped_and_counted(marked, caplog):
    rows = [{"prompt": p, "response": r} for p, r in [("q", "x"), ("q", "0123456"), ("0123456", "x")]]
    assert marked(*rows, limit=8) == [ONE_TURN, "<bos><user>q<eos><assistant>[012]"]
    assert re.search(r"Dropped 1 of 3 rows with nothing to train on within 8 tokens", caplog.text)
    assert re.search(r"Truncated 1 of 3 rows on the right to 8 tokens", caplog.text)
    assert marked(rows[2], limit=8, tokenization={"truncation_side": "left"}) == ["<bos>456<eos><assistant>[x<eos>]"]
    assert marked(*rows, limit=8, tokenization={"truncation_side": None}) == [ONE_TURN]
    assert marked(*rows, dataset_cfg={"filter": {"max_length": 7}}) == [ONE_TURN]
    assert len(marked(*rows, dataset_cfg={"filter": {"min_length": 8}})) == 2
    with pytest.raises(UserError, match="chosen and rejected are the same once truncated"):
        marked({"prompt": "q", "chosen": "0001", "rejected": "0002"}, shape=RowParser.pair, limit=8)


def test_a_prompt_has_a_limit_of_its_own_and_each_response_keeps_its_own_end(marked):
    row = {"prompt": "0123456", "chosen": "x", "rejected": "yyyy"}
    options = {"max_prompt_length": 5, "truncation_side": "keep_end"}
    assert marked(row, shape=RowParser.pair, limit=8, tokenization=options) == [
        "456<eos><assistant>[x<eos>]",
        "6<eos><assistant>[yyyy<eos>]",
    ]
    assert marked({"messages": [Q, A]}, tokenization=options) == [ONE_TURN]
    scored = marked(row, shape=RowParser.pair, target="score", tokenization=options)
    assert scored == marked(row, shape=RowParser.pair, target="score")


def test_a_number_of_rows_can_be_held_out(tmp_path):
    file = str(write_rows(tmp_path / "a.jsonl", [{"prompt": f"q{i}", "response": "x"} for i in range(40)]))
    parts = Loader(DataConfig(dataset_name=file, val_fraction=7), 0, RowParser.demonstration).load()
    assert [len(part.table) for part in parts] == [33, 7]
    with pytest.raises(UserError, match="leaves none to train on"):
        Loader(DataConfig(dataset_name=file, val_fraction=40), 0, RowParser.demonstration).load()
    for wrong in (1, 2.5):
        with pytest.raises(ValueError, match="a whole number of rows above 1"):
            DataConfig(val_fraction=wrong)


TOOL = {
    "name": "add",
    "description": "Sums.",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer", "description": "It."}}},
}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": '{"n": 77}'}}
OPENAI = {
    "messages": [Q, {"role": "assistant", "content": None, "tool_calls": [CALL]}, say("tool", "RESULT"), A],
    "tools": [{"type": "function", "function": TOOL}],
}


def test_tools_are_spelled_out_where_the_template_would_drop_them(marked):
    turns = [
        ("human", "q"),
        ("function_call", '{"name": "add", "arguments": {"n": 77}}'),
        ("observation", "RESULT"),
        ("gpt", "x"),
    ]
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([TOOL])}
    first, second = marked(OPENAI, sharegpt, tokenizer=byte_tokenizer(TEMPLATE))
    assert first == second
    assert '"Sums."' in first
    assert first.endswith(
        '<assistant>[<tool_call>\n{"name": "add", "arguments": {"n": 77}}\n</tool_call><eos>]'
        "<user><tool_response>\nRESULT\n</tool_response><eos><assistant>[x<eos>]"
    )


def test_the_cache_serves_the_same_rows_and_never_changed_ones(marked, monkeypatch, tmp_path):
    chunks, original = [], Encoder.encode_chunk
    monkeypatch.setattr(Encoder, "encode_chunk", lambda self, rows: chunks.append(len(rows)) or original(self, rows))
    rows, cache = [{"prompt": "q", "response": str(i)} for i in range(1200)], str(tmp_path / "cache")
    first = marked(*rows, cache_dir=cache, num_workers=3)
    assert first == [ONE_TURN.replace("x", str(i)) for i in range(1200)]
    assert (marked(*rows, cache_dir=cache), sum(chunks)) == (first, 1200)
    assert marked(*rows[:-1], {"prompt": "q", "response": "x"}, cache_dir=cache)[-1] == ONE_TURN
    assert sum(chunks) == 2 * 1200
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace("{{ bos_token }}", "")
    assert marked(*rows, cache_dir=cache, tokenizer=tokenizer)[0] == first[0].removeprefix("<bos>")


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("chat/alpaca.json", "demonstration task"),
        ("chat/tool_calls_sharegpt.json", "demonstration task"),
        ("chat/preferences_sharegpt.json", "demonstration pair task"),
        *((f"math/{name}.jsonl", "demonstration") for name in ("aime24", "amc23", "mawps_singleop")),
        ("gsm8k/test.jsonl", "demonstration"),
        ("gsm8k/model_solutions.jsonl", "demonstration task"),
    ],
)
def test_public_files_work_unedited(public_data, name, shapes):
    config, text = DataConfig(dataset_name=str(public_data / name)), (public_data / name).read_text()
    count = len(json.loads(text) if name.endswith(".json") else text.strip().split("\n"))
    for shape in shapes.split():
        table = Loader(config, 0, getattr(RowParser, shape)).load()[0].table
        if shape == "task":
            assert sum(task.answer is not None for task in table) == count
        else:
            assert len(Encoder(Template(byte_tokenizer(TEMPLATE)), config, 10**5, "all").encode(table, "k")[1]) == count

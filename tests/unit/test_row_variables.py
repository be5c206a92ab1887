"""A row's column `chat_template_kwargs` reaches the chat template, as it does in transformers."""

import pytest

from nemo_rl.config.data import DataConfig
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.files import RawRow
from nemo_rl.data.hints import HintWriter
from nemo_rl.data.parsing import RowParser
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.errors import UserError
from nemo_rl.runtime.evaluation.response_rows import generated_row
from tests.support.chats import template_of
from tests.support.models import TEMPLATE
from tests.support.runs import say
from tests.support.scripted import call, theatre

# As in SmolLM3's: a list of tools by another name, and a variable that the template may also assign.
SOURCE = "{% if messages[0].role == 'system' %}{% set mode = 'own' %}{% endif %}[{{ mode }} {{ xml_tools }}]" + TEMPLATE
VARIABLES = {"mode": "brief", "xml_tools": ["clock"]}
COLUMN = {"chat_template_kwargs": VARIABLES | {"unset": None, "empty": "", "unknown": True}}
PARSER = RowParser(DataConfig(), is_vision_model=False)
ASKED = say("user", "Why?")


def written(template, messages, **options):
    return template.tokenizer.apply_chat_template(messages, tokenize=False, **VARIABLES, **options)


@pytest.mark.parametrize(
    ("shape", "columns", "target"),
    [
        ("demonstration", {"messages": [ASKED, say("assistant", "So.")]}, "all"),
        ("demonstration", {"messages": [ASKED, say("assistant", "So.")]}, "every_token"),
        ("pair", {"prompt": "Why?", "chosen": "So.", "rejected": "No."}, "all"),
        ("pair", {"prompt": "Why?", "chosen": "So.", "rejected": "No."}, "score"),
        ("labelled", {"prompt": "Why?", "completion": "So.", "label": True}, "all"),
    ],
)
def test_a_supervised_row_is_written_with_them(shape, columns, target):
    template = template_of(SOURCE)
    example = getattr(PARSER, shape)(RawRow(columns | COLUMN, "a row"), "")
    (encoded,) = Encoder(template, DataConfig(), 1000, target).encode_chunk([example])
    for sequence in encoded.sequences:
        reply = say("assistant", ["So.", "No."][sequence.side])
        assert template.decode(sequence.tokens) == written(template, [ASKED, reply])
    (remark,) = encoded.remarks
    assert "chat_template_kwargs.unknown" in remark.text


def test_a_prompt_is_measured_sampled_hinted_and_saved_with_them(caplog):
    template = template_of(SOURCE)
    task = PARSER.task(RawRow({"prompt": "Why?"} | COLUMN, "a row"), "")
    expected = written(template, [ASKED], add_generation_prompt=True)
    renderer = PromptRenderer(template, 1000, DataConfig())
    assert renderer.lengths(renderer.within_limit(DiskList([task]), "rows")) == [len(template.encode([expected])[0])]
    assert "no use for chat_template_kwargs.unknown in 1 of 1 row" in caplog.text
    hinted = HintWriter("{prompt} Think.", "hint", template).teacher_prompt(task)
    assert template.decode(hinted) == expected.replace("Why?", "Why? Think.")
    with theatre(template) as stage:
        row = generated_row(stage.play("So.", on=task), task, template, with_reward=False)
    assert stage.actor.seen == [expected]
    assert row == task.row | {"response": "So.", "stop_reason": "stop"}


def test_later_turns_have_them_too():
    task = PARSER.task(RawRow({"prompt": "Why?"} | COLUMN, "a row"), "")
    with theatre(template_of(SOURCE), tools=["calculator"]) as stage:
        stage.play(call("calculator", expression="6 * 7"), "So.", on=task)
    assert ["[brief ['clock']]" in prompt for prompt in stage.actor.seen] == [True, True]


def test_the_column_can_be_ignored_and_must_otherwise_be_an_object():
    row = RawRow({"prompt": "Why?", "chat_template_kwargs": "brief"}, "a row")
    ignoring = RowParser(DataConfig(ignore_columns=["chat_template_kwargs"]), is_vision_model=False)
    assert ignoring.task(row, "").variables is None
    with pytest.raises(UserError, match=r"chat_template_kwargs.*must be an object"):
        PARSER.task(row, "")

"""Reasoning and tool calls survive the way from an episode, through a saved row, to SFT."""

import json

import pytest

from nemo_rl.config.data import DataConfig
from nemo_rl.data.chat import probes
from nemo_rl.data.chat.turns import write_turn
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.files import RawRow
from nemo_rl.data.parsing import RowParser
from nemo_rl.runtime.evaluation.response_rows import generated_row
from tests.support.chats import shipped_with_trl, template_of
from tests.support.scripted import byte_template, call, theatre

PARSER = RowParser(DataConfig(), is_vision_model=False)


def saved(stage, template, columns, *lines):
    episode = stage.play(*lines, on=(task := PARSER.task(RawRow(columns, "a row"), "")))
    return episode, json.loads(json.dumps(generated_row(episode, task, template, with_reward=False)))


def trained(row, template):
    example = PARSER.demonstration(RawRow(row, "a row"), "")
    (encoded,) = Encoder(template, DataConfig(), 10**4, "all").encode_chunk([example])
    tokens = [token for own in encoded.sequences for token, mark in zip(*own[1:], strict=True) if mark]
    return template.decode(tokens)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4", "gptoss"])
@pytest.mark.parametrize("calls", [False, True])
def test_a_reply_is_trained_as_it_was_sampled_and_in_another_family_s_form(name, calls):
    template = template_of(shipped_with_trl(name))
    reply = (probes.CALLED if calls else probes.ANSWERED) | {"reasoning_content": "Let me see."}
    written = write_turn(template, [probes.ASKED, reply], probes.TOOLS).reply
    line = written
    for end in [*template.end_texts, template.tokenizer.eos_token]:
        line = line.rstrip().removesuffix(end)
    with theatre(template) as stage:
        _, row = saved(stage, template, {"prompt": probes.QUESTION, "tools": probes.TOOLS, "output": "old"}, line)
    assert row["response"] == line and trained(row, template) == written
    other = byte_template("qwen3")
    assert trained(row, other) == write_turn(other, [probes.ASKED, reply], probes.TOOLS).reply


def test_all_the_policy_s_turns_are_trained_and_no_result_of_a_tool():
    template = byte_template()
    lines = call("calculator", expression="6 * 7"), "It is that."
    with theatre(tools=["calculator"]) as stage:
        episode, row = saved(stage, template, {"question": "6 * 7?", "answer": "old"}, *lines)
    assert row["tools"] == episode.task.tools and row["sampled_chat"][-1]["content"] == "42"
    assert trained(row, template).split() == "<|im_end|> ".join([*lines, ""]).split()

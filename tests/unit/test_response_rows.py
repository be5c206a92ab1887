"""Reasoning and tool calls survive the way from an episode, through a saved row, to SFT."""

import json
from dataclasses import replace

import pytest

from nemo_rl.config.data import DataConfig
from nemo_rl.data.chat import probes
from nemo_rl.data.chat.turns import write_turn
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.files import RawRow
from nemo_rl.data.parsing import RowParser
from nemo_rl.errors import UserError
from nemo_rl.runtime.evaluation.response_rows import evaluated_row, generated_row, verdict_columns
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


AGENT = """
import openai

TOOLS = [{"type": "function", "function": {"name": "double", "description": "", "parameters": {"type": "object"}}}]

def agent(task, base_url, api_key, model):
    ask = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Quick: {task.question}"}]
    reply = ask(model=model, messages=chat, tools=TOOLS).choices[0].message
    if task.row["goes_on"]:
        later = [("user", "Example?"), ("assistant", "Written by the agent."), ("user", "Now you.")]
        chat += [reply, *({"role": role, "content": text} for role, text in later)]
        ask(model=model, messages=chat, tools=TOOLS)
    return 1
"""


@pytest.mark.parametrize("lines", [["One."], ["One.", "Two."]])
def test_an_agent_s_row_has_the_chat_that_the_policy_saw(lines, tmp_path):
    template = byte_template()
    (tmp_path / "agent.py").write_text(AGENT)
    with theatre(agent=f"{tmp_path}/agent.py:agent") as stage:
        _, row = saved(stage, template, {"prompt": "Count.", "goes_on": len(lines) > 1}, *lines)
    (chat,) = PARSER.demonstration(RawRow(row, "a row"), "").alternatives
    assert template.render(chat.messages[:-1], tools=chat.tools, generation_prompt=True) == stage.actor.seen[-1]
    assert trained(row, template).split() == [f"{line}<|im_end|>" for line in lines]


def test_a_row_says_nothing_of_an_older_score_and_marks_a_missing_one():
    template = byte_template()
    older = {"reward": 1, "reward_parts": {"a": 1}, "reward/a": 1, "timed_out": True, "forfeited": True}
    task = PARSER.task(RawRow({"prompt": "Go.", "response": "old"} | older, "a row"), "")
    with theatre() as stage:
        episode = stage.play("new", on=task)
    record = {"prompt": "Go.", "response": "new", "answer": None}
    for row in (
        generated_row(episode, task, template, with_reward=False),
        evaluated_row(episode, task, template, record),
    ):
        assert older.keys().isdisjoint(row) and {name: row[f"row_{name}"] for name in older} == older
    for metric, column in {"reward_timeouts": "timed_out", "env/forfeited": "forfeited"}.items():
        row = generated_row(replace(episode, metrics={metric: 1}), task, template, with_reward=True)
        assert row[column] is True


@pytest.mark.parametrize("labels", [[1, 0], [2, 1.0], ["neutral", "Good"], [True]])
def test_kto_finds_no_verdict_on_the_new_response(labels):
    tasks = [PARSER.task(RawRow({"prompt": "Go.", "label": label}, "a row"), "") for label in labels]
    with theatre() as stage:
        episodes = stage.play_all(tasks, [["new"]] * len(tasks))
    for episode, task, label in zip(episodes, tasks, labels, strict=True):
        row = generated_row(episode, task, byte_template(), with_reward=False, verdicts=verdict_columns(tasks))
        assert row["row_label"] == label
        with pytest.raises(UserError, match="no label says whether the reply is good"):
            PARSER.labelled(RawRow(row, "a row"), "")
    assert not verdict_columns([replace(tasks[0], row={"label": "sports"})])


AGENT_WITH_VARIABLES = """
import openai

def agent(task, base_url, api_key, model):
    options = {"chat_template_kwargs": {"reasoning_effort": "high", "model_identity": "You are Ada."}}
    openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(
        model=model, messages=task.messages, extra_body=options
    )
    return 1
"""


def test_an_agent_s_template_variables_are_saved_and_trained_with(tmp_path):
    template = template_of(shipped_with_trl("gptoss"))
    (tmp_path / "agent.py").write_text(AGENT_WITH_VARIABLES)
    columns = {"prompt": "Count.", "chat_template_kwargs": {"reasoning_effort": "low"}}
    with theatre(template, agent=f"{tmp_path}/agent.py:agent") as stage:
        _, row = saved(stage, template, columns, "<|channel|>final<|message|>One.")
    assert row["chat_template_kwargs"] == {"reasoning_effort": "high", "model_identity": "You are Ada."}
    assert row["row_chat_template_kwargs"] == {"reasoning_effort": "low"}
    example = PARSER.demonstration(RawRow(row, "a row"), "")
    ((sequence,), _, _) = Encoder(template, DataConfig(), 10**4, "all").encode_chunk([example])[0]
    assert template.decode(sequence.tokens[: sequence.trained.index(1)]) == stage.actor.seen[0]
    assert "You are Ada." in stage.actor.seen[0]
    assert "One." in trained(row | {"chat_template_kwargs": {"tokenize": True}}, byte_template())

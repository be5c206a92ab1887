"""Every published template, over plain, multi-turn, reasoning and tool chats: in SFT, in DPO and in an episode.

Each part of a chat is a word of its own, so that the rules can be checked on the text without any of our own parsing.
"""

import os
import re
from itertools import pairwise
from pathlib import Path

import pytest

from nemo_rl.config.data import DataConfig
from nemo_rl.data.chat.turns import write_turn
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.hints import HintWriter
from nemo_rl.data.messages import to_messages
from nemo_rl.data.task import Chat, Example
from tests.support.chats import CASES, TOOLS, calling, encoded, shipped_with_trl, template_of
from tests.support.runs import say
from tests.support.scripted import task, theatre

PUBLISHED = sorted(Path(os.environ.get("NEMO_RL_TEST_DATA", "none"), "templates").glob("*.jinja"))
SOURCES = {path.stem: path.read_text() for path in [*PUBLISHED, *sorted(CASES.glob("*.jinja"))]}
SOURCES |= {
    name: shipped_with_trl(name)
    for name in (
        "gemma4_v7",
        "glm4_7",
        "mistral_medium_3_5",
        "deepseek_r1_distill",
        "deepseekv4_1_flash",
        "qwen3_coder",
    )
}
ONE_CALL_A_TURN = {"gptoss", "llama3_1", "llama3_2", "first_call_only"}
NO_TEXT_BESIDE_A_CALL = {"llama3_1", "llama3_2"}
NO_SYSTEM_MESSAGE = {"gemma"}
# In these, the form for a reply without reasoning is a closer alone.
BEGINS_CLOSED = {"glm4_7", "deepseekv4_1_flash"}
MARKS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>")]


def thinking(content, reasoning):
    return say("assistant", content) | {"reasoning_content": reasoning}


CHATS = {
    "plain": [say("user", "ASK1"), say("assistant", "SAY1")],
    "system": [say("system", "RULE1"), say("user", "ASK1"), say("assistant", "SAY1")],
    "multi-turn": [say("user", "ASK1"), say("assistant", "SAY1"), say("user", "ASK2"), say("assistant", "SAY2")],
    "reasoning": [say("user", "ASK1"), thinking("SAY1", "THINK1"), say("user", "ASK2"), thinking("SAY2", "THINK2")],
    "reasoning in the content": [
        say("user", "ASK1"),
        say("assistant", "<think>THINK1</think>SAY1"),
        say("user", "ASK2"),
        say("assistant", "THINK2\n</think>\n\nSAY2"),
    ],
    "tools": [
        say("user", "ASK1"),
        calling({"item": "ITEM1"}, reasoning_content="THINK1"),
        say("tool", "RESULT1"),
        calling({"item": "ITEM2"}),
        say("tool", "RESULT2"),
        say("assistant", "SAY1"),
        say("user", "ASK2"),
        thinking("SAY2", "THINK2"),
    ],
    "two calls": [
        say("user", "ASK1"),
        calling({"item": "ITEM1"}, {"item": "ITEM2"}),
        say("tool", "RESULT1"),
        say("tool", "RESULT2"),
        say("assistant", "SAY1"),
    ],
    "text and a call": [say("user", "ASK1"), calling({"item": "ITEM1"}, content="SAY1")],
}
NO_FORM = {"two calls": ONE_CALL_A_TURN, "text and a call": NO_TEXT_BESIDE_A_CALL, "system": NO_SYSTEM_MESSAGE}
every_template = pytest.mark.parametrize("name", SOURCES)


def assistant_s_words(text):
    return sorted(re.findall(r"(?:SAY|THINK|ITEM)\d", str(text)))


def check_rules(name, sequences, replies):
    """`replies` are the messages that must be trained."""
    trained = [text for stretches in sequences for text, is_trained in stretches if is_trained]
    assert not re.search("ASK|RULE|RESULT", "".join(trained)), sequences
    assert assistant_s_words(trained) == assistant_s_words(replies), sequences
    ends = (*template_of(SOURCES[name]).end_texts, "<eos>")
    assert all(any(end in text for end in ends) for text in trained), sequences
    for stretches in sequences:
        # A template's own instructions, before the first question, may name the marks.
        text = "".join(text for text, _ in stretches).partition("ASK1")[2]
        for opener, closer in MARKS:
            order = "".join(
                "(" if mark == opener else ")" for mark in re.findall(f"{re.escape(opener)}|{re.escape(closer)}", text)
            )
            assert re.fullmatch(r"(\(?\))*" if name in BEGINS_CLOSED else r"(\(\))*", order), text


def test_the_published_templates_are_among_these(public_data):
    assert len(PUBLISHED) >= 25


@every_template
def test_sft_trains_all_of_the_assistant_s_and_nothing_else(name):
    template = template_of(SOURCES[name])
    for kind, chat in CHATS.items():
        sequences, remarks = encoded(template, chat, tools=TOOLS if "tool_calls" in chat[1] else None)
        if name in NO_FORM.get(kind, ()):
            assert not sequences and remarks[0].startswith("Dropped"), kind
        else:
            assert not remarks, kind
            check_rules(name, sequences, [message for message in chat if message["role"] == "assistant"])


@every_template
def test_dpo_trains_each_side_s_own_reply_behind_the_same_history(name):
    template = template_of(SOURCES[name])
    for kind in ("plain", "multi-turn", "reasoning", "tools"):
        *history, chosen = CHATS[kind]
        rejected = calling({"item": "ITEM9"}) if kind == "tools" else thinking("SAY9", "THINK9")
        pair = [*history, chosen], [*history, rejected]
        sequences, remarks = encoded(template, *pair, tools=TOOLS if kind == "tools" else None, start=len(history))
        assert len(sequences) == 2 and not remarks
        check_rules(name, sequences[:1], [chosen])
        check_rules(name, sequences[1:], [rejected])
        contexts = [re.findall(r"[A-Z]+\d", stretches[0][0]) for stretches in sequences]
        assert contexts[0] == contexts[1] and "ASK1" in contexts[0]


ENVIRONMENT = '''
from nemo_rl import Environment, Transition

class Shop(Environment):
    async def step(self, message):
        parts = message.get("reasoning_content", ""), message["content"].strip()
        if parts[1] == "SAY1":
            return Transition(0, False, [{"role": "user", "content": "ASK2"}])
        return Transition(float(parts in [("THINK2", "SAY2"), ("", "SAY2")]), True)

def stock(item: str):
    """Count an item."""
    return f"RESULT for {item.lower()}"
'''


def as_the_model_writes(template, history, reply, tools):
    """What SFT trains, less the end token. None if the generation prompt leaves no room for the reply's reasoning."""
    prompt, text, _ = write_turn(template, [*history, reply], tools)
    if prompt != template.render(history, tools, generation_prompt=True):
        return None
    return text[: min(text.rfind(end) for end in (*template.end_texts, "<eos>") if end in text)]


@every_template
@pytest.mark.parametrize("with_tools", [False, True], ids=["chat", "tools"])
def test_an_episode_of_two_turns_reads_each_reply_and_trains_what_was_sampled(name, with_tools, tmp_path):
    (tmp_path / "shop.py").write_text(ENVIRONMENT)
    template, tools = template_of(SOURCES[name]), [f"{tmp_path}/shop.py:stock"] if with_tools else []
    first = calling({"item": "ITEM1"}) if with_tools else say("assistant", "SAY1")
    question, schemas = say("user", "ASK1"), TOOLS if with_tools else None
    histories = [question], [question, first, say("tool" if with_tools else "user", "More")]
    replies = [first | {"reasoning_content": "THINK1"}, thinking("SAY2", "THINK2")]
    if as_the_model_writes(template, histories[0], replies[0], schemas) is None:
        replies = [first, say("assistant", "SAY2")]
    lines = [as_the_model_writes(template, *turn, schemas) for turn in zip(histories, replies, strict=True)]
    with theatre(template, name=f"{tmp_path}/shop.py:Shop", tools=tools) as play:
        episode = play.play(*lines, on=task("ASK1"))

    assert episode.reward == 1 and episode.response == lines[1]
    assert ("RESULT for item1" if with_tools else "ASK2") in play.actor.seen[1]
    assert ("ITEM1" if with_tools else "SAY1") in play.actor.seen[1]
    sequences = []
    for sample in episode.samples(0):
        edges = [0, *(at for at in range(1, len(sample.tokens)) if sample.trained[at] != sample.trained[at - 1]), None]
        sequences.append([(play.text(sample.tokens[a:b]), sample.trained[a]) for a, b in pairwise(edges)])
    check_rules(name, sequences, replies)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "llama3_2", "gemma3", "mistral_medium_3_5"])
@pytest.mark.parametrize("chat", ["reasoning", "tools"])
def test_a_hint_changes_the_first_question_of_each_sample_and_nothing_else(name, chat):
    if name not in SOURCES:
        pytest.skip("NEMO_RL_TEST_DATA has no published templates")
    template = template_of(SOURCES[name])
    messages = to_messages(CHATS[chat], "user", "the row")
    example = Example((Chat(messages, tools=TOOLS if chat == "tools" else None),), {"solution": "HINT1"})
    (row,) = Encoder(template, DataConfig(), 10**6, "all").encode_chunk([example])
    original, replacement = HintWriter("{prompt} {solution}", "hint", template)(example)
    assert row.sequences
    for _, tokens, trained in row.sequences:
        assert not any(trained[: len(original)])
        hinted = template.decode([*replacement, *tokens[len(original) :]])
        assert hinted == template.decode(tokens).replace("ASK1", "ASK1 HINT1")

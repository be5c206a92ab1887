"""An episode as the text that a reward model scores."""

import json
from contextlib import suppress
from typing import Any

from nemo_rl.data.chat.reasoning import reasoning_of
from nemo_rl.data.chat.replies import EMPTY_REPLY, without_control_marks
from nemo_rl.data.chat.turns import Unwritable, write_scored
from nemo_rl.data.task import Message, Tool
from nemo_rl.data.template import Template, TemplateRefusal


def scored_text(template: Template, prompt: list[Message], transcript: list[Message], tools: list[Tool] | None) -> str:
    """Write a prompt and all that followed it as `rm` writes its rows, or else with calls and results as plain text.

    The policy wrote the replies, so they must neither forge a turn with a special token nor make the template fail.
    """
    turns = []
    for turn in transcript:
        if turn["role"] == "assistant":
            turns.append(_defused(_scored_fields(turn), template))
        else:
            turns.append(turn)
    with suppress(TemplateRefusal, Unwritable):
        for end, turn in enumerate(turns[:-1], 1):
            if "tool_calls" in turn:  # the template may have no form for these calls
                write_scored(template, [*prompt, *turns[:end]], tools)
        return write_scored(template, [*prompt, *turns], tools).text
    return template.render([*prompt, *_as_plain_text(turns)], tools)


def _scored_fields(reply: Message) -> Message:
    """Return only the fields of a sampled reply that a reward model should see."""
    return {key: reply[key] for key in ("role", "content", "reasoning_content", "tool_calls") if key in reply}


def _defused(value: Any, template: Template) -> Any:
    """Apply `Template.defused` to every string in a value, however deeply it is nested."""
    if isinstance(value, dict):
        return {template.escape_special_tokens(key): _defused(item, template) for key, item in value.items()}
    if isinstance(value, list):
        return [_defused(item, template) for item in value]
    return template.escape_special_tokens(value) if isinstance(value, str) else value


def _as_plain_text(turns: list[Message]) -> list[Message]:
    """Return turns that any template takes: the user and the assistant by turns, and neither with nothing to say."""
    plain: list[Message] = []
    for turn in turns:
        if turn["role"] == "assistant":
            pieces = [without_control_marks(turn["content"])]
            for call in turn.get("tool_calls", ()):
                function = json.dumps(call["function"], ensure_ascii=False)
                pieces.append(f"<tool_call>\n{function}\n</tool_call>")
            content = "\n".join(pieces).strip() or EMPTY_REPLY
            reasoning = without_control_marks(reasoning_of(turn))
            plain.append({"role": "assistant", "content": content, "reasoning_content": reasoning})
            continue
        content = turn["content"]
        if turn["role"] == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
        if plain and plain[-1]["role"] == "user":
            plain[-1]["content"] += f"\n{content}"
        else:
            plain.append({"role": "user", "content": content})
    return plain

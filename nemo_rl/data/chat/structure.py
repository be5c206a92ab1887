"""Moving the reasoning and the tool calls that a data set wrote inside a reply's text into fields of their own."""

import json
import re
from typing import Any

from nemo_rl.data.chat.reasoning import Split, mark_positions, reasoning_of, without_reasoning
from nemo_rl.data.chat.reply_form import ReplyForm
from nemo_rl.data.task import Message

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>\s*|\Z)", re.DOTALL)


def inline_reasoning(content: str, form: ReplyForm) -> Split | None:
    """Return the reasoning block with which a message's content begins, if it has a finished one."""
    split = form.split(content)
    if split.marks is None or not split.is_finished:
        return None
    openers, closers = mark_positions(split.marks, content)
    if openers:
        is_one_leading_block = len(openers) == 1 and not content[: openers[0]].strip()
        return split if is_one_leading_block else None
    # Data that was sampled behind a prompt with the opener lacks it. A sentence that names the closer is no such block.
    before = content[: closers[-1]]
    after = content[closers[-1] + len(split.marks.closer) :]
    is_named = before.endswith((" ", "'", '"')) and not after.startswith("\n")
    return None if is_named else split


def with_reasoning_apart(message: Message, form: ReplyForm) -> Message:
    """Move the reasoning at the start of a message's content to `reasoning_content`."""
    split = inline_reasoning(message["content"], form)
    if split is None:
        return message
    given = reasoning_of(message).strip()
    if given and split.reasoning and given != split.reasoning:
        reasoning = f"{given}\n\n{split.reasoning}"
    else:
        reasoning = given or split.reasoning
    apart = without_reasoning(message) | {"content": form.unframed(split.rest)}
    return apart | {"reasoning_content": reasoning} if reasoning else apart


def with_calls_apart(message: Message) -> Message:
    """Move the calls in Hermes' tags that end a message's content to `tool_calls`."""
    content, tag, rest = message["content"].partition("<tool_call>")
    if not tag or message.get("tool_calls") or _TAGGED_CALL.sub("", tag + rest):
        return message
    functions = [_function_in(text) for text in _TAGGED_CALL.findall(tag + rest)]
    if None in functions:
        return message
    calls = [{"type": "function", "function": function} for function in functions]
    return message | {"content": content.rstrip(), "tool_calls": calls}


def _function_in(text: str) -> dict[str, Any] | None:
    """Return the name and the arguments of a call that is written as JSON, or None if the text is no such call."""
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    match call:
        case {"name": str(name), "arguments": dict(arguments)}:
            return {"name": name, "arguments": arguments}
    return None

"""Chats and tools in OpenAI's or ShareGPT's form, brought to the one form that templates take."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from nemo_rl.data.columns import get, is_blank
from nemo_rl.data.task import Message, Tool
from nemo_rl.errors import UserError

ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES = {"developer": "system", "human": "user", "gpt": "assistant", "chatgpt": "assistant"}
_OTHER_NAMES |= dict.fromkeys(("observation", "function", "ipython"), "tool")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # as in Anthropic's transcripts
_WRITTEN_CHAT = re.compile(
    r"""\s*\[\s*\{(?=.*['"](role|from)['"]\s*:)\s*['"](role|content|from|value)['"]""", re.DOTALL
)
_SPELLED_OUT = ("role", "content", "from", "value", "function_call", "tool_calls")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def to_messages(value: Any, role: str, where: str) -> list[Message]:
    """A cell with text, a message or a list of messages. Text is spoken by `role`."""
    if isinstance(value, str) and _WRITTEN_CHAT.match(value):  # in a CSV cell, as JSON or as pandas writes it
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return to_messages(parse(value.strip()), role, where)
        raise UserError(f"{where}: this looks like a list of messages, and is not valid JSON: {value!r:.80}")
    if isinstance(value, str) and value.startswith("\n\nHuman:"):
        turns = _SPEAKER.split(value)[1:]
        value = [{"role": speaker, "content": text} for speaker, text in zip(turns[::2], turns[1::2], strict=True)]
    if isinstance(value, str):
        return [{"role": role, "content": checked_text(value, where)}]
    if not isinstance(value, list | dict):
        raise UserError(f"{where}: this must be text or a list of messages, not {value!r:.60}")
    return [_message(item, where) for item in (value if isinstance(value, list) else [value])]


def to_tools(value: Any, where: str) -> list[Tool] | None:
    tools = [] if is_blank(value) else _parsed(value, where)
    if not isinstance(tools, list):
        raise UserError(f"{where}: tools are a list of functions' schemas, not {tools!r:.60}")
    return [{"type": "function", "function": _function(tool, where)} for tool in tools] or None


def checked_text(text: str, where: str) -> str:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise UserError(f"{where}: the text holds {half[0]!a}, half of a character, which no tokenizer accepts")
    return text


def _message(item: Any, where: str) -> Message:
    is_sharegpt = not isinstance(get(item, "role"), str)
    role, content = (get(item, key) for key in (("from", "value") if is_sharegpt else ("role", "content")))
    role = role.strip().lower() if isinstance(role, str) else None
    calls: Any = next((c for key in ("tool_calls", "function_call") if not is_blank(c := get(item, key))), [])
    if role == "function_call":
        role, content, calls = "assistant", "", content
    if calls and is_blank(content):
        content = ""
    if isinstance(content, list) and all(isinstance(get(part, "text"), str) for part in content):
        content = "".join(get(part, "text") for part in content)  # OpenAI's parts, which few templates take
    if isinstance(content, list) and any(re.search("image|video", str(get(part, "type"))) for part in content):
        raise UserError(f"{where}: a message holds an image or a video, and the model reads only text")
    if role is None or not isinstance(content, str):
        raise UserError(
            f"{where}: a message needs a `role` and a `content`, or `from` and `value`, that are text, "
            f"unlike {item!r:.80}"
        )
    if (role := _OTHER_NAMES.get(role, role)) not in ROLES:  # many templates would skip it without a word
        raise UserError(f"{where}: the role {role!r} is none of {', '.join([*ROLES, *_OTHER_NAMES])}")
    # Parquet gives each message the keys of all the others, as nulls, and templates test for a key's presence.
    extras = {key: value for key, value in item.items() if value is not None and key.lower() not in _SPELLED_OUT}
    if calls := _parsed(calls, where):
        extras["tool_calls"] = [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": role, "content": checked_text(content, where), **extras}


def _call(call: Any, where: str) -> dict[str, Any]:
    function = _function(call, where)
    arguments = _parsed(function.get("arguments") or {}, where)  # OpenAI's are JSON text, and templates want an object
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(item: Any, where: str) -> dict[str, Any]:
    function = item.get("function") or item if isinstance(item, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"{where}: a tool or a call needs a `name`, unlike {item!r:.80}")
    return function


def _parsed(value: Any, where: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where}: a tool or a call is not valid JSON: {value!r:.80}") from error

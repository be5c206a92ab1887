"""Chats and tools as OpenAI, ShareGPT and other libraries save them, brought to the one form that templates take."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from nemo_rl.data.chat.reasoning import REASONING_KEYS, reasoning_of, without_reasoning
from nemo_rl.data.columns import get, is_blank
from nemo_rl.data.task import Message, Tool, turn_weight
from nemo_rl.errors import UserError

ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES = {"developer": "system", "human": "user"}
_OTHER_NAMES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant")
_OTHER_NAMES |= dict.fromkeys(("observation", "function", "ipython", "tool_response", "function_response"), "tool")
_CALL_ROLES = ("function_call", "tool_call")  # the message is one call, or a list of calls, as JSON
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # as in Anthropic's transcripts
_WRITTEN_CHAT = re.compile(
    r"""\s*\[\s*\{(?=.*['"](role|from)['"]\s*:)\s*['"](role|content|from|value)['"]""", re.DOTALL
)
_SPELLED_OUT = ("role", "content", "from", "value", "function_call", "tool_calls")
_TAGGED_RESULT = re.compile(r"<tool_response>(.*?)(?:</tool_response>\s*|\Z)", re.DOTALL)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def to_messages(value: Any, role: str, where: str) -> list[Message]:
    """Read a cell with text, a message or a list of messages. Text is spoken by `role`."""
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
    messages: list[Message] = []
    given = value if isinstance(value, list) else [value]
    for item in (piece for whole in given for piece in _with_tool_parts_apart(whole)):
        message = _message(item, where)
        if _role_of(item) in _CALL_ROLES and messages and _continues(messages[-1], message):
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
        elif isinstance(message.get("tool_responses"), list) and message["tool_responses"]:
            messages += _with_results_apart(message, where)
        elif message["role"] == "tool":
            messages += _untagged(message)
        else:
            messages.append(message)
    return messages


def to_tools(value: Any, where: str) -> list[Tool] | None:
    tools = [] if is_blank(value) else _parsed(value, where)
    if not isinstance(tools, list):
        raise UserError(f"{where}: tools are a list of functions' schemas, not {tools!r:.60}")
    return [{"type": "function", "function": _function(_parsed(tool, where), where)} for tool in tools] or None


def checked_text(text: str, where: str) -> str:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise UserError(f"{where}: the text holds {half[0]!a}, half of a character, which no tokenizer accepts")
    return text


def _role_of(item: Any) -> str | None:
    names = (get(item, key) for key in ("role", "from"))
    return next((name.strip().lower() for name in names if isinstance(name, str)), None)


def _with_tool_parts_apart(item: Any) -> list[Any]:
    """Take calls and results out of a message's parts, where Anthropic and LLaMA-Factory put them."""
    parts = item.get("content") if isinstance(item, dict) else None
    if not isinstance(parts, list) or _OTHER_NAMES.get(role := _role_of(item) or "", role) == "tool":
        return [item]
    calls = []
    results = []
    rest = []
    for part in parts:
        match part:
            case {"type": "tool_use" | "tool_call", "value": call} if call:
                calls.append(call)
            case {"type": "tool_use" | "tool_call"}:
                calls.append(part)
            case {"type": "tool_result"}:
                content = part.get("content") or ""
                results.append({"role": "tool", "content": content, "tool_call_id": part.get("tool_use_id")})
            case _:
                rest.append(part)
    if calls:
        return [*results, item | {"content": rest, "tool_calls": [*calls, *(item.get("tool_calls") or ())]}]
    return results if results and not rest else [*results, item | {"content": rest}]


def _message(item: Any, where: str) -> Message:
    role = _role_of(item)
    content = get(item, "content" if isinstance(get(item, "role"), str) else "value")
    calls: Any = next((c for key in ("tool_calls", "function_call") if not is_blank(c := get(item, key))), [])
    if role in _CALL_ROLES:
        role, content, calls = "assistant", "", content
    role = _OTHER_NAMES.get(role or "", role)
    thoughts = ""
    if isinstance(content, list) and all(map(_is_a_part, content)):
        content, thoughts = _text_and_reasoning(content, where)
    if role == "tool" and isinstance(content, dict | list | int | float) and not is_blank(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if role and is_blank(content) and (calls or reasoning_of(item) or get(item, "tool_responses")):
        content = ""
    if role is None or not isinstance(content, str):
        raise UserError(
            f"{where}: a message needs a `role` and a `content`, or `from` and `value`, that are text, "
            f"unlike {item!r:.80}"
        )
    if role not in ROLES:  # many templates would skip it without a word
        raise UserError(f"{where}: the role {role!r} is none of {', '.join([*ROLES, *_OTHER_NAMES, *_CALL_ROLES])}")

    # Parquet gives each message the keys of all the others, as nulls, and templates test for a key's presence.
    extras = {key: value for key, value in item.items() if value is not None and key.lower() not in _SPELLED_OUT}
    message = {"role": role, "content": checked_text(content, where), **extras}
    if thoughts:
        message["reasoning_content"] = thoughts
    if calls := _parsed(calls, where):
        message["tool_calls"] = [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    if role == "assistant":
        _check_reply(message, where)
    return message


def _check_reply(message: Message, where: str) -> None:
    for key in REASONING_KEYS:
        if not (isinstance(message.get(key), str | bool) or is_blank(message.get(key)) or message[key] in ([], {})):
            raise UserError(f"{where}: a message's `{key}` must be text, not {message[key]!r:.60}")
    checked_text(reasoning_of(message), where)
    if message.get("train_detail"):
        raise UserError(f"{where}: `train_detail` marks parts of a turn, and only whole turns can be left untrained")
    try:
        turn_weight(message)
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def _is_a_part(part: Any) -> bool:
    """Whether this is one of the parts that a message's content is a list of, rather than a tool's data."""
    kind = get(part, "type")
    is_known = isinstance(kind, str) and re.search("text|think|reason|image|video", kind)
    return bool(is_known) or isinstance(get(part, "text"), str)


def _text_and_reasoning(parts: list[Any], where: str) -> tuple[str, str]:
    """Join OpenAI's, Anthropic's or another library's parts, which few templates take."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        kind = str(get(part, "type"))
        if re.search("image|video", kind):
            raise UserError(f"{where}: a message holds an image or a video, and the model reads only text")
        values = (get(part, key) for key in ("text", "value", "content", *REASONING_KEYS))
        text = next((value for value in values if isinstance(value, str)), None)
        if text is None:
            raise UserError(f"{where}: a part of a message has no text: {part!r:.80}")
        (thoughts if re.search("think|reason", kind) else texts).append(text)
    return "".join(texts), "\n\n".join(thoughts)


def _continues(earlier: Message, call: Message) -> bool:
    """Whether a call that is a message of its own, as in ms-swift's rows, belongs to the reply before it."""
    return earlier["role"] == "assistant" and "tool_calls" in call and turn_weight(earlier) == turn_weight(call)


def _untagged(result: Message) -> list[Message]:
    """Take a tool's results out of Hermes' tags, which the template writes itself."""
    content = result["content"].lstrip()
    if not content.startswith("<tool_response>") or _TAGGED_RESULT.sub("", content):
        return [result]
    return [result | {"content": text.strip()} for text in _TAGGED_RESULT.findall(content)]


def _with_results_apart(reply: Message, where: str) -> list[Message]:
    """Split a message in Gemma 4's form, which holds calls, their results, and what the assistant says after them."""
    results = []
    for given in reply["tool_responses"]:
        if get(given, "response") is None:
            raise UserError(f"{where}: each of `tool_responses` needs a `response`, unlike {given!r:.80}")
        results.append(_message({"role": "tool", "name": get(given, "name"), "content": get(given, "response")}, where))
    calls = {key: value for key, value in reply.items() if key != "tool_responses"} | {"content": ""}
    answer = {key: value for key, value in without_reasoning(calls).items() if key != "tool_calls"}
    before = [calls] if "tool_calls" in calls else []
    after = [answer | {"content": reply["content"]}] if reply["content"] else []
    return [*before, *results, *after]


def _call(call: Any, where: str) -> dict[str, Any]:
    call = _parsed(call, where)
    function = _function(call, where)
    given: Any = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {})
    arguments = _parsed(given, where)  # OpenAI's are JSON text, and templates want an object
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

"""Converting chats and tools, as OpenAI, ShareGPT and other libraries save them, to the form that templates take."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from nemo_rl.data.chat.reasoning import REASONING_KEYS, reasoning_of, without_reasoning
from nemo_rl.data.columns import first_value, get, is_blank
from nemo_rl.data.task import Message, Tool, turn_weight
from nemo_rl.errors import UserError

ROLES = ("system", "user", "assistant", "tool")
_ROLE_ALIASES = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
    "tool_response": "tool",
    "function_response": "tool",
}
_CALL_ROLES = ("function_call", "tool_call")  # the message is one call, or a list of calls, as JSON
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # as in Anthropic's transcripts
_SERIALIZED_CHAT = re.compile(
    r"""\s*\[\s*\{(?=.*['"](role|from)['"]\s*:)\s*['"](role|content|from|value)['"]""", re.DOTALL
)
_CONVERTED_KEYS = ("role", "content", "from", "value", "function_call", "tool_calls")
_TAGGED_RESULT = re.compile(r"<tool_response>(.*?)(?:</tool_response>\s*|\Z)", re.DOTALL)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def to_messages(value: Any, role: str, where: str) -> list[Message]:
    """Convert a cell that holds text, a message or a list of messages to a list of messages.

    Plain text becomes one message of `role`. `where` is the cell's location, with which any error begins.
    """
    if isinstance(value, str) and _SERIALIZED_CHAT.match(value):  # in a CSV cell, as JSON or as pandas writes it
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
    items = []
    for item in value if isinstance(value, list) else [value]:
        items += _with_tool_parts_apart(item)
    messages: list[Message] = []
    for item in items:
        message = _to_message(item, where)
        if _role_of(item) in _CALL_ROLES and messages and _belongs_to_reply(messages[-1], message):
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
        elif isinstance(message.get("tool_responses"), list) and message["tool_responses"]:
            messages += _with_results_apart(message, where)
        elif message["role"] == "tool":
            messages += _without_result_tags(message)
        else:
            messages.append(message)
    return messages


def to_tools(value: Any, where: str) -> list[Tool] | None:
    """Convert a cell with a list of tools, or its JSON, to schemas in OpenAI's form. Return None if it has no tools."""
    if is_blank(value):
        return None
    given = _parse_json(value, where)
    if not isinstance(given, list):
        raise UserError(f"{where}: tools are a list of functions' schemas, not {given!r:.60}")
    tools = []
    for tool in given:
        function = _function_of(_parse_json(tool, where), where)
        tools.append({"type": "function", "function": function})
    return tools or None


def awaiting_reply(messages: list[Message]) -> list[Message] | None:
    """Return the messages without the assistant's at their end, or None if the rest has no text."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    if all(is_blank(message["content"]) for message in messages[:end]):
        return None
    return messages[:end]


def is_whole_chat(reply: list[Message]) -> bool:
    """Whether the messages in a response's column are a conversation from its start, and not only the reply."""
    return bool(reply) and reply[0]["role"] != "assistant"


def checked_text(text: str, where: str) -> str:
    """Return the text, or raise a `UserError` if it holds a lone surrogate, which no tokenizer accepts."""
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise UserError(f"{where}: the text holds {half[0]!a}, half of a character, which no tokenizer accepts")
    return text


def _role_of(item: Any) -> str | None:
    """Return a message's `role`, or ShareGPT's `from`, in lower case. Return None if it has neither."""
    for key in ("role", "from"):
        name = get(item, key)
        if isinstance(name, str):
            return name.strip().lower()
    return None


def _with_tool_parts_apart(item: Any) -> list[Any]:
    """Take calls and results out of a message's parts, where Anthropic and LLaMA-Factory put them."""
    parts = item.get("content") if isinstance(item, dict) else None
    if not isinstance(parts, list):
        return [item]
    role = _role_of(item) or ""
    if _ROLE_ALIASES.get(role, role) == "tool":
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
    if results and not rest:
        return results
    return [*results, item | {"content": rest}]


def _to_message(item: Any, where: str) -> Message:
    """Convert one message in any library's form to OpenAI's, with text as its content."""
    role = _role_of(item)
    content = get(item, "content" if isinstance(get(item, "role"), str) else "value")
    calls = first_value(item, ("tool_calls", "function_call"))
    if role in _CALL_ROLES:
        role = "assistant"
        calls = content
        content = ""
    role = _ROLE_ALIASES.get(role or "", role)
    reasoning = ""
    if isinstance(content, list) and all(map(_is_content_part, content)):
        content, reasoning = _text_and_reasoning(content, where)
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
        raise UserError(f"{where}: the role {role!r} is none of {', '.join([*ROLES, *_ROLE_ALIASES, *_CALL_ROLES])}")

    # Parquet gives each message the keys of all the others, as nulls, and templates test for a key's presence.
    extras = {key: value for key, value in item.items() if value is not None and key.lower() not in _CONVERTED_KEYS}
    message = {"role": role, "content": checked_text(content, where), **extras}
    if reasoning:
        message["reasoning_content"] = reasoning
    calls = _parse_json(calls, where)
    if calls:
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_to_tool_call(call, where) for call in calls]
    if role == "assistant":
        _check_reply(message, where)
    return message


def _check_reply(message: Message, where: str) -> None:
    """Refuse an assistant's message whose reasoning is not text, or whose weight cannot be applied."""
    for key in REASONING_KEYS:
        value = message.get(key)
        is_empty = is_blank(value) or value in ([], {})
        if not is_empty and not isinstance(value, str | bool):
            raise UserError(f"{where}: a message's `{key}` must be text, not {value!r:.60}")
    checked_text(reasoning_of(message), where)
    if message.get("train_detail"):
        raise UserError(f"{where}: `train_detail` marks parts of a turn, and only whole turns can be left untrained")
    try:
        turn_weight(message)
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


def _is_content_part(part: Any) -> bool:
    """Whether this is one of the parts that a message's content is a list of, rather than a tool's data."""
    kind = get(part, "type")
    if isinstance(kind, str) and re.search("text|think|reason|image|video", kind):
        return True
    return isinstance(get(part, "text"), str)


def _text_and_reasoning(parts: list[Any], where: str) -> tuple[str, str]:
    """Join the parts of a message's content into its text and its reasoning. Few templates take a list of parts."""
    texts: list[str] = []
    reasoning: list[str] = []
    for part in parts:
        kind = str(get(part, "type"))
        if re.search("image|video", kind):
            raise UserError(f"{where}: a message holds an image or a video, and the model reads only text")
        values = (get(part, key) for key in ("text", "value", "content", *REASONING_KEYS))
        text = next((value for value in values if isinstance(value, str)), None)
        if text is None:
            raise UserError(f"{where}: a part of a message has no text: {part!r:.80}")
        if re.search("think|reason", kind):
            reasoning.append(text)
        else:
            texts.append(text)
    return "".join(texts), "\n\n".join(reasoning)


def _belongs_to_reply(earlier: Message, call: Message) -> bool:
    """Whether a call that is a message of its own, as in ms-swift's rows, belongs to the reply before it."""
    return earlier["role"] == "assistant" and "tool_calls" in call and turn_weight(earlier) == turn_weight(call)


def _without_result_tags(result: Message) -> list[Message]:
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
        result = {"role": "tool", "name": get(given, "name"), "content": get(given, "response")}
        results.append(_to_message(result, where))
    calls = {key: value for key, value in reply.items() if key != "tool_responses"} | {"content": ""}
    messages = [calls, *results] if "tool_calls" in calls else results
    if reply["content"]:
        answer = {key: value for key, value in without_reasoning(calls).items() if key != "tool_calls"}
        messages.append(answer | {"content": reply["content"]})
    return messages


def _to_tool_call(call: Any, where: str) -> dict[str, Any]:
    """Convert a call in any library's form to OpenAI's, with its arguments as a dict."""
    call = _parse_json(call, where)
    function = _function_of(call, where)
    arguments = function.get("arguments") or function.get("parameters") or function.get("args") or function.get("input")
    arguments = _parse_json(arguments or {}, where)  # OpenAI's are JSON text, and templates want an object
    converted = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        return {"id": call["id"], **converted}
    return converted


def _function_of(item: Any, where: str) -> dict[str, Any]:
    """Return the part of a tool or a call that has its name: what is under `function`, or else the item itself."""
    if isinstance(item, dict):
        function = item.get("function") or item
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            return function
    raise UserError(f"{where}: a tool or a call needs a `name`, unlike {item!r:.80}")


def _parse_json(value: Any, where: str) -> Any:
    """Parse a tool or a call that is JSON text. Any other value is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where}: a tool or a call is not valid JSON: {value!r:.80}") from error

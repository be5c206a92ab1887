"""OpenAI's Responses API, as a translation to and from a chat completion. Nothing is stored between requests."""

import secrets
from collections.abc import Iterator
from itertools import count, groupby
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from nemo_rl.data.task import Message
from nemo_rl.errors import UserError
from nemo_rl.rollouts.endpoint.bodies import ChatBody, Fields, ModelRequest
from nemo_rl.rollouts.endpoint.choices import Json

_CHAT_FIELDS = {"model", "temperature", "top_p", "parallel_tool_calls", "chat_template_kwargs"}
_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
}


class _Text(Fields):
    format: Json = Field({"type": "text"})


class _Reasoning(Fields):
    effort: str | None = None


class ResponsesBody(ModelRequest):
    """The body of a request to `/v1/responses`."""

    input: str | Annotated[list[Json], Field(min_length=1)]
    instructions: str | None = None
    tools: list[Json] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    temperature: float | None = None
    top_p: float | None = None
    max_output_tokens: PositiveInt | None = None
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    stream: bool = False
    include: list[Literal["reasoning.encrypted_content"]] = Field([])  # reasoning always comes, as plain text
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    chat_template_kwargs: Json = Field({})

    def as_chat(self) -> ChatBody:
        """Return the chat request that asks for the same."""
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = self.model_dump(include=_CHAT_FIELDS) | {
            "messages": system + _as_messages(items),
            "tools": list(map(_as_tool, self.tools)),
            "tool_choice": _nested(self.tool_choice, "function"),
            "response_format": _nested(self.text.format, "json_schema"),
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "stream_options": {"include_usage": True},
        }
        return ChatBody.model_validate(chat)


def _as_tool(tool: Json) -> Json:
    """Return a function as a chat request has it. Any other tool would be shown to the policy as a function."""
    if tool.get("type") != "function" or "name" not in tool:
        raise UserError(f"tools: a tool has the type `function` and a `name`, unlike {tool!r:.80}")
    return _nested(tool, "function")


def _nested(value: Any, kind: str) -> Any:
    """Move the fields of an object of this type under a key of that name, where a chat request has them.

    Clients send null for a field that they leave out, and a template would write that into the prompt.
    """
    if not (isinstance(value, dict) and value.get("type") == kind):
        return value
    return {"type": kind, kind: {name: field for name, field in value.items() if name != "type" and field is not None}}


def _as_messages(items: list[Json]) -> list[Message]:
    """Gather the items of each reply, which are its reasoning, text and calls in that order, into one message."""
    messages: list[Message] = []

    def reply(*, without: tuple[str, ...]) -> Message:
        """Return the assistant's message that an item belongs to: the last, unless that has any of these keys."""
        if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in without):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case {"type": "reasoning"}:
                if text := _as_content(item.get("content")):  # a summary or encrypted content is not the reasoning
                    reply(without=("reasoning_content", "content", "tool_calls"))["reasoning_content"] = text
            case {"role": "assistant", "content": content}:
                reply(without=("content", "tool_calls"))["content"] = _as_content(content)
            case {"type": "function_call", "call_id": str(call_id), "name": name, "arguments": arguments}:
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                reply(without=()).setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _as_content(output)})
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _as_content(content)})
            case _:
                raise UserError(f"input: an item is a message, reasoning, a call or its output, unlike {item!r:.80}")
    return _in_the_order_of_calls(messages)


def _in_the_order_of_calls(messages: list[Message]) -> list[Message]:
    """Sort each run of results by their calls. The API pairs the two by their ids, which most templates do not show."""
    positions: dict[str, int] = {}  # of each call so far, by its id
    ordered: list[Message] = []

    def position_of(result: Message) -> int:
        call_id = result.get("tool_call_id")
        if call_id not in positions:
            raise UserError(f"input: before this output there is no call with the id {call_id!r:.80}")
        return positions[call_id]

    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        for message in sorted(run, key=position_of) if are_results else run:
            positions |= {call["id"]: index for index, call in enumerate(message.get("tool_calls", ()))}
            ordered.append(message)
    return ordered


def _as_content(content: Any) -> Any:
    """Rename the parts of a message. Text alone becomes one string."""
    if not isinstance(content, list):
        return content
    parts: list[Json] = []
    for part in content:
        match part:
            case {"text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(url)}:
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case _:
                raise UserError(f"input: a message holds text and images, unlike {part!r:.80}")
    if all("text" in part for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def as_response(completion: Json, body: ResponsesBody) -> Json:
    """Return a chat completion in the form of a response."""
    (choice,) = completion["choices"]
    message = choice["message"]
    items = []
    if reasoning := message.get("reasoning_content"):
        items.append(_text_item("reasoning_content", reasoning))
    if message["content"] or "tool_calls" not in message:
        items.append(_text_item("content", message["content"]))
    items += map(_call_item, message.get("tool_calls", ()))
    if choice["finish_reason"] == "length" and "tool_calls" not in message:
        items[-1]["status"] = "incomplete"
    return _finished(_begun(completion, body), items, choice["finish_reason"], completion["usage"])


class ResponseEvents:
    """Turns the chunks of a chat completion into the events of a response."""

    def __init__(self, body: ResponsesBody) -> None:
        self._body = body
        self._response: Json = {}
        self._numbers = count()
        self._items: list[Json] = []  # those that are done
        self._field: str | None = None  # of the chat's message, whose text fills the item that is open
        self._item: Json = {}
        self._pieces: list[str] = []
        self._finish_reason = ""

    def of(self, chunk: Json) -> list[Json]:
        """Return the events for the next chunk."""
        return [event | {"sequence_number": next(self._numbers)} for event in self._events(chunk)]

    def failure(self, error: Json) -> Json:
        """Return the event that ends a stream with an error. OpenAI's client raises only if it has the key `error`."""
        fields = {name: error["error"][name] for name in ("message", "code", "param")}
        return {"type": "error", "sequence_number": next(self._numbers), **fields, **error}

    def _events(self, chunk: Json) -> Iterator[Json]:
        if not self._response:
            self._response = _begun(chunk, self._body)
            yield {"type": "response.created", "response": self._response}
            yield {"type": "response.in_progress", "response": self._response}
        if "usage" in chunk:  # the last chunk
            response = _finished(self._response, self._items, self._finish_reason, chunk["usage"])
            yield {"type": f"response.{response['status']}", "response": response}
            return
        (choice,) = chunk["choices"]
        delta = choice["delta"]
        for field in ("reasoning_content", "content"):
            if delta.get(field):
                yield from self._add_text(field, delta[field])
        if choice["finish_reason"]:
            self._finish_reason = choice["finish_reason"]
            if self._field != "content" and "tool_calls" not in delta:  # a reply without calls has a message
                yield from self._add_text("content", "")
            if self._finish_reason == "length" and "tool_calls" not in delta:
                self._item["status"] = "incomplete"
            yield from self._close_text()
            for call in delta.get("tool_calls", ()):
                yield from self._add_call(_call_item(call))

    def _add_text(self, field: str, text: str) -> Iterator[Json]:
        if field != self._field:
            yield from self._close_text()
            self._field = field
            self._item = _text_item(field, "")
            yield self._event("output_item.added", item=self._item | {"content": [], "status": "in_progress"})
            yield self._part_event("content_part.added", part=self._item["content"][0])
        self._pieces.append(text)
        yield self._part_event(f"{self._item['content'][0]['type']}.delta", delta=text, logprobs=[])

    def _close_text(self) -> Iterator[Json]:
        if not self._field:
            return
        part = self._item["content"][0] | {"text": "".join(self._pieces)}
        yield self._part_event(f"{part['type']}.done", text=part["text"], logprobs=[])
        yield self._part_event("content_part.done", part=part)
        item = self._item | {"content": [part]}
        yield self._event("output_item.done", item=item)
        self._items.append(item)
        self._field = None
        self._pieces = []

    def _add_call(self, item: Json) -> Iterator[Json]:
        yield self._event("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        yield self._event("function_call_arguments.delta", delta=item["arguments"], item_id=item["id"])
        yield self._event("function_call_arguments.done", arguments=item["arguments"], item_id=item["id"])
        yield self._event("output_item.done", item=item)
        self._items.append(item)

    def _event(self, kind: str, **fields: Any) -> Json:
        """Return an event of the newest item."""
        return {"type": f"response.{kind}", "output_index": len(self._items), **fields}

    def _part_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item["id"], content_index=0, **fields)


def _begun(completion: Json, body: ResponsesBody) -> Json:
    """Return a response that has no output yet. `completion` is a chat completion, or a chunk of one."""
    return body.model_dump(include=_ECHOED_FIELDS) | {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": completion["created"],
        "model": completion["model"],
        "system_fingerprint": completion["system_fingerprint"],
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }


def _finished(response: Json, items: list[Json], finish_reason: str, usage: Json) -> Json:
    is_cut_off = finish_reason == "length"
    return response | {
        "status": "incomplete" if is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
        "output": items,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
            # Clients insist on these. Neither is counted apart.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _text_item(field: str, text: str) -> Json:
    """Return the item for a chat message's `reasoning_content` or `content`."""
    if field == "reasoning_content":
        content: list[Json] = [{"type": "reasoning_text", "text": text}]
        return {"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": content}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": _new_id("msg"), "status": "completed", "role": "assistant", "content": content}


def _call_item(call: Json) -> Json:
    item = {"type": "function_call", "id": _new_id("fc"), "status": "completed", "call_id": call["id"]}
    return item | call["function"]


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"

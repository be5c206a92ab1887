"""OpenAI's Responses API, as a translation to and from a chat completion. Nothing is stored between requests."""

import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from nemo_rl.data.task import Message
from nemo_rl.errors import UserError
from nemo_rl.rollouts.endpoint.bodies import ChatBody, Fields, ModelRequest
from nemo_rl.rollouts.endpoint.choices import Json

_CHAT_FIELDS = {"model", "temperature", "top_p", "parallel_tool_calls", "chat_template_kwargs"}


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
    chat_template_kwargs: Json = Field({})

    def as_chat(self) -> ChatBody:
        """Return the chat request that asks for the same."""
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = self.model_dump(include=_CHAT_FIELDS) | {
            "messages": system + _as_messages(items),
            "tools": [_nested(tool, "function") for tool in self.tools],
            "tool_choice": _nested(self.tool_choice, "function"),
            "response_format": _nested(self.text.format, "json_schema"),
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
        }
        return ChatBody.model_validate(chat)


def _nested(value: Any, kind: str) -> Any:
    """Move the fields of an object of this type under a key of that name, where a chat request has them."""
    if not (isinstance(value, dict) and value.get("type") == kind):
        return value
    return {"type": kind, kind: {name: field for name, field in value.items() if name != "type"}}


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
            case {"type": "reasoning", "content": [{"text": str(text)}]}:
                reply(without=("reasoning_content", "content", "tool_calls"))["reasoning_content"] = text
            case {"role": "assistant", "content": content}:
                reply(without=("content", "tool_calls"))["content"] = _as_content(content)
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                reply(without=()).setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _as_content(output)})
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _as_content(content)})
            case _:
                raise UserError(f"input: an item is a message, reasoning, a call or its output, unlike {item!r:.80}")
    return messages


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
    usage = completion["usage"]
    is_cut_off = choice["finish_reason"] == "length"
    return body.model_dump(include={"instructions", "metadata", "parallel_tool_calls", "tool_choice", "tools"}) | {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": completion["created"],
        "model": completion["model"],
        "system_fingerprint": completion["system_fingerprint"],
        "status": "incomplete" if is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
        "output": list(_as_items(choice["message"])),
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
            # Clients insist on these. Neither is counted apart.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _as_items(message: Message) -> Iterator[Json]:
    if reasoning := message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        yield {"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": content}
    if message["content"] or "tool_calls" not in message:
        content = [{"type": "output_text", "text": message["content"], "annotations": []}]
        yield {"type": "message", "id": _new_id("msg"), "status": "completed", "role": "assistant", "content": content}
    for call in message.get("tool_calls", ()):
        yield {
            "type": "function_call",
            "id": _new_id("fc"),
            "status": "completed",
            "call_id": call["id"],
            **call["function"],
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def as_events(response: Json) -> list[Json]:
    """Return a finished response in the form of a stream."""
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events: list[Json] = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(response["output"]):
        events += [event | {"output_index": index} for event in _item_events(item)]
    events.append({"type": f"response.{response['status']}", "response": response})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def _item_events(item: Json) -> Iterator[Json]:
    """Yield an item as it is added empty, filled by one delta, and done."""
    where = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield {"type": "response.output_item.added", "item": item | {"arguments": "", "status": "in_progress"}}
        yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"], **where}
        yield {"type": "response.function_call_arguments.done", "arguments": item["arguments"], **where}
    else:
        (part,) = item["content"]
        where["content_index"] = 0
        yield {"type": "response.output_item.added", "item": item | {"content": [], "status": "in_progress"}}
        yield {"type": "response.content_part.added", "part": part | {"text": ""}, **where}
        yield {"type": f"response.{part['type']}.delta", "delta": part["text"], "logprobs": [], **where}
        yield {"type": f"response.{part['type']}.done", "text": part["text"], "logprobs": [], **where}
        yield {"type": "response.content_part.done", "part": part, **where}
    yield {"type": "response.output_item.done", "item": item}

"""Rows of NeMo Gym, whose prompt and tools are a request to OpenAI's Responses API.

Gym's agent gets the row as it is. What is read here is only shown, measured and used to hold rows out.
"""

import json
from typing import Any

from nemo_rl.config.data import GYM_REQUEST
from nemo_rl.data.columns import lookup, parse_cell, where
from nemo_rl.data.files import RawRow
from nemo_rl.data.messages import awaiting_reply, to_messages
from nemo_rl.data.questions import stable_hash
from nemo_rl.data.task import Message
from nemo_rl.errors import UserError


def as_plain_row(row: RawRow) -> RawRow:
    """Return a row with only the request's messages, its tools and any expected answer."""
    location = where(row, GYM_REQUEST)
    request = parse_cell(lookup(row, GYM_REQUEST))
    if not (isinstance(request, dict) and isinstance(request.get("input"), str | list)):
        raise UserError(f"{location}: this must be a request with an `input`, not {request!r:.60}")
    given = request["input"]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if request.get("instructions"):
        items = [{"role": "system", "content": request["instructions"]}, *items]
    messages = to_messages([message for item in items for message in _as_messages(item)], "user", location)
    if not any(message["role"] == "user" for message in awaiting_reply(messages) or ()):
        # The agent writes the opening. The hash tells the rows apart, so that some can be held out.
        messages.append({"role": "user", "content": f"<the opening of task {stable_hash(row.values) & 0xFFFFFFFF:x}>"})
    tools = [_as_function(tool) for tool in request.get("tools") or ()]
    values = {GYM_REQUEST: messages, "tools": tools or None}
    if isinstance(row.values.get("expected_answer"), str):
        values["expected_answer"] = row.values["expected_answer"]
    return RawRow(values, row.location)


def _as_messages(item: Any) -> list[Message]:
    """Return one item of a request's input in a form that `to_messages` reads."""
    match item:
        case {"type": "reasoning"}:
            return []
        case {"type": "function_call", "name": name, "arguments": arguments}:
            call = {"name": name, "arguments": parse_cell(arguments)}
            if not isinstance(call["arguments"], dict):  # an earlier model's malformed call
                return [{"role": "assistant", "content": json.dumps(call)}]
            return [{"role": "tool_call", "content": call | {"id": item.get("call_id")}}]
        case {"type": "function_call_output", "output": output}:
            return [{"role": "tool", "content": output, "tool_call_id": item.get("call_id")}]
        case {"role": role, "content": content}:
            return [{"role": role, "content": content or "", "tool_calls": item.get("tool_calls")}]
    return [item]  # which is then refused


def _as_function(tool: Any) -> Any:
    """Return a tool without the fields that Gym keeps from the model."""
    if not isinstance(tool, dict):
        return tool
    return {key: value for key, value in tool.items() if key not in ("type", "strict")}

"""From a chat request to the messages, tools and variables that the template gets."""

import json
from itertools import takewhile
from typing import Any

from nemo_rl.config.data import MediaConfig
from nemo_rl.data.chat.variables import Variables, settable_variables
from nemo_rl.data.media_files import MediaReader, has_media_parts
from nemo_rl.data.messages import checked_text, to_messages, to_tools
from nemo_rl.data.task import Message, Tool
from nemo_rl.data.template import Template, with_instruction
from nemo_rl.errors import UserError
from nemo_rl.rollouts.endpoint.bodies import ChatBody


def read_messages(body: ChatBody, template: Template) -> list[Message]:
    """Return the request's chat, which asks for JSON if `response_format` does."""
    checked_text(json.dumps(body.messages, ensure_ascii=False), "messages")
    given = [_restore_reply(message) for message in body.messages]
    if template.why_no_images and has_media_parts(given):
        raise UserError(f"messages: a message holds an image or a video, and {template.why_no_images}")
    if template.processor:
        given = MediaReader(MediaConfig(), "messages", ()).with_markers(given)
    messages = _with_one_system_message(to_messages(given, "user", "messages"))
    if instruction := body.response_format.instruction:
        return with_instruction(messages, instruction)
    return messages


def read_tools(body: ChatBody) -> list[Tool] | None:
    """Return the tools that the policy is shown."""
    if body.tool_choice == "none":
        return None
    tools = to_tools(body.tools, "tools")
    checked_text(json.dumps(tools, ensure_ascii=False), "tools")
    if body.must_call and not tools:
        raise UserError("tool_choice: it asks for a call, and the request has no tools")
    if body.named_function and body.named_function not in [tool["function"]["name"] for tool in tools or ()]:
        raise UserError(f"tool_choice: none of the request's tools is named {body.named_function!r:.80}")
    return tools


def read_variables(body: ChatBody, template: Template, *, with_tools: bool) -> Variables:
    """Return `chat_template_kwargs`, and `reasoning_effort` by the template's name for it."""
    variables = dict(body.chat_template_kwargs)
    if not (variables or body.reasoning_effort):
        return variables
    known = settable_variables(template.tokenizer, with_tools=with_tools)
    offer = f"It takes {', '.join(sorted(known)) or 'none'}."
    for name in variables:
        if name not in known:
            raise UserError(f"chat_template_kwargs.{name:.80}: this is not an option of the chat template. {offer}")
    if not body.reasoning_effort:
        return variables
    if body.reasoning_effort == "none" and "enable_thinking" in known:
        return {"enable_thinking": False} | variables
    if "reasoning_effort" not in known:
        raise UserError(f"reasoning_effort: this is not an option of the chat template. {offer}")
    return {"reasoning_effort": body.reasoning_effort} | variables


def _restore_reply(message: Message) -> Message:
    """Undo what clients do to a reply: an empty one comes back with no content, and a malformed call as a call."""
    if message.get("role") != "assistant":
        return message
    content = "" if message.get("content") is None else message["content"]
    calls = message.get("tool_calls")
    if not (isinstance(content, str) and isinstance(calls, list)):
        return message | {"content": content}
    well_formed = []
    for call in calls:
        if text := _malformed_arguments(call):
            content += text
        else:
            well_formed.append(call)
    return message | {"content": content, "tool_calls": well_formed}


def _malformed_arguments(call: Any) -> str | None:
    """Return a call's arguments if they are text that is not JSON."""
    match call:
        case {"function": {"arguments": str(arguments)}}:
            try:
                json.loads(arguments)
            except (ValueError, RecursionError):
                return arguments
    return None


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Join the system messages that open a chat. Frameworks send several, and many templates refuse a second."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(opening) < 2:
        return messages
    joined = "\n\n".join(message["content"] for message in opening)
    return [{"role": "system", "content": joined}, *messages[len(opening) :]]

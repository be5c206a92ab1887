"""From a sampled reply to a choice of OpenAI's API."""

import json
import re
from typing import Any

from nemo_rl.data.reasoning import THINK_END, split_reasoning
from nemo_rl.data.task import Message
from nemo_rl.data.template import Template
from nemo_rl.data.tool_calls import call_id
from nemo_rl.rollouts.dialogue import Dialogue, Prompt
from nemo_rl.rollouts.endpoint.bodies import Body, ChatBody, TextBody
from nemo_rl.rollouts.reply import Constraint, Reply

Json = dict[str, Any]


def text_choice(body: TextBody, template: Template, reply: Reply) -> Json:
    scores = None
    if body.logprobs is not None:
        scores = {"tokens": [template.decode([token]) for token in reply.tokens], "token_logprobs": reply.logprobs}
    return {"finish_reason": reply.stop_reason, "text": _text(body, template, reply), "logprobs": scores}


def chat_choice(
    body: ChatBody, template: Template, dialogue: Dialogue, prompt: Prompt, constraint: Constraint, reply: Reply
) -> Json:
    """Return the choice, and have the dialogue remember the reply in the form in which a client will send it back."""
    message = dialogue.message(prompt, reply)
    if _has_allowed_calls(body, message):
        served = message | {"tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}
    elif body.must_call and reply.stop_reason != "length":
        message = {"role": "assistant", "content": template.decode(reply.spoken)}
        served = _as_malformed_call(message["content"], body, prompt, constraint, template)
    else:
        message = {"role": "assistant", "content": _text(body, template, reply)}
        if body.response_format.instruction:
            message = _with_reasoning_apart(message, template, reply)
        served = message
    dialogue.remember(prompt, reply, message)

    scores = None
    if body.logprobs:
        entries: list[Json] = [
            {"token": template.decode([token]), "logprob": logprob, "bytes": None, "top_logprobs": []}
            for token, logprob in zip(reply.tokens, reply.logprobs, strict=True)
        ]
        scores = {"content": entries}
    finish_reason = "tool_calls" if "tool_calls" in served else reply.stop_reason
    return {"finish_reason": finish_reason, "message": served, "logprobs": scores}


def _has_allowed_calls(body: ChatBody, message: Message) -> bool:
    """Whether the reply has calls, and only such as the request allows.

    Several calls in one JSON list cannot be stopped after the first. Serving only that one would train calls that the
    client never saw, so such a reply counts as malformed.
    """
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if body.named_function:
        return names == [body.named_function]
    if body.allows_one_call:
        return len(names) == 1
    return bool(names)


def _with_json_arguments(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_malformed_call(
    text: str, body: ChatBody, prompt: Prompt, constraint: Constraint, template: Template
) -> Message:
    """Return a call whose arguments are all that the policy wrote for it, which a client then fails to parse.

    To repair the call, or to sample it again, would reward a reply that the policy did not give.
    """
    written = text.partition(THINK_END)[2] if constraint.after_reasoning else text
    written = written.lstrip()
    opening = template.decode(constraint.after_reasoning or constraint.start).lstrip()
    name = body.named_function or _attempted_name(written, opening, prompt.tool_names)
    function = {"name": name, "arguments": written}
    call = {"id": call_id(len(prompt.messages), 0), "type": "function", "function": function}
    return {"role": "assistant", "content": text.removesuffix(written), "tool_calls": [call]}


def _attempted_name(written: str, opening: str, names: list[str]) -> str:
    """Return the word that a malformed call has where its forced opening leaves room for the name."""
    if len(names) == 1:  # then the opening holds it
        return names[0]
    for word in re.finditer(r"[\w.-]+", written):
        if word.end() > len(opening) or (word.end() == len(opening) and word[0] in names):
            return word[0]
    return "unnamed"


def _with_reasoning_apart(message: Message, template: Template, reply: Reply) -> Message:
    """Leave only the answer in `content`, which a client that asked for JSON parses whole."""
    # Where the tags are special tokens, the content has lost them.
    for text in (message["content"], template.decode(reply.spoken)):
        if THINK_END in text:
            reasoning, answer = split_reasoning(text)
            return message | {"content": answer, "reasoning_content": reasoning}
    return message


def _text(body: Body, template: Template, reply: Reply) -> str:
    """Return the reply's text. OpenAI leaves out the stop string, which ends in the last token."""
    text = template.decode(reply.spoken, special_tokens=False)
    if reply.stop_reason == "length" or reply.has_stop_token:
        return text
    before = len(template.decode(reply.tokens[:-1], special_tokens=False).rstrip("\N{REPLACEMENT CHARACTER}"))
    starts = [text.find(stop, max(0, before - len(stop) + 1)) for stop in body.stops]
    return text[: min((start for start in starts if start >= 0), default=None)]

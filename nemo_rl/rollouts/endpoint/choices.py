"""From a sampled reply to a choice of OpenAI's API."""

import json
import re
from dataclasses import replace
from typing import Any

from nemo_rl.data.chat.reasoning import without_reasoning
from nemo_rl.data.chat.replies import call_id
from nemo_rl.data.task import Message
from nemo_rl.data.template import Template
from nemo_rl.rollouts.dialogue import Dialogue, Prompt
from nemo_rl.rollouts.endpoint.bodies import Body, ChatBody, TextBody
from nemo_rl.rollouts.reply import Constraint, Reply

Json = dict[str, Any]


def text_choice(body: TextBody, template: Template, reply: Reply) -> Json:
    """Return a reply as a choice of a text completion."""
    return {"finish_reason": reply.stop_reason, "text": served_text(body, template, reply, special_tokens=False)}


def chat_choice(
    body: ChatBody, template: Template, dialogue: Dialogue, prompt: Prompt, constraint: Constraint, reply: Reply
) -> Json:
    """Return the choice, and have the dialogue remember the reply in the form in which a client will send it back."""
    message = dialogue.message(prompt, reply)
    if _has_allowed_calls(body, message):
        sent_back = _openai_fields(message)
        served = sent_back | {"tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}
    elif body.must_call and reply.stop_reason != "length":
        sent_back = _openai_fields(dialogue.message(replace(prompt, tools=None), reply))
        served = _as_malformed_call(sent_back, body, prompt, constraint, template)
    else:
        text = served_text(body, template, reply, special_tokens=True)
        served = _openai_fields(dialogue.message(replace(prompt, tools=None), reply, text))
        if prompt.tools:  # as beside a call: a stream must send the start before it is known whether one follows
            served["content"] = served["content"].lstrip()
        sent_back = served
    # Many clients do not send the reasoning back.
    dialogue.remember(prompt, reply, sent_back, without_reasoning(sent_back))
    return {"finish_reason": "tool_calls" if "tool_calls" in served else reply.stop_reason, "message": served}


def token_fields(body: ChatBody | TextBody, template: Template, reply: Reply, start: int = 0) -> Json:
    """Return a choice's `logprobs` and `token_ids` for the tokens from `start` on, if the request asks for them."""
    tokens = reply.tokens[start:]
    fields: Json = {"logprobs": None}
    if isinstance(body, ChatBody) and body.logprobs:
        entries: list[Json] = [
            {"token": template.decode([token]), "logprob": logprob, "bytes": None, "top_logprobs": []}
            for token, logprob in zip(tokens, reply.logprobs(start), strict=True)
        ]
        fields["logprobs"] = {"content": entries}
    elif isinstance(body, TextBody) and body.logprobs is not None:
        texts = [template.decode([token]) for token in tokens]
        fields["logprobs"] = {"tokens": texts, "token_logprobs": reply.logprobs(start)}
    if body.return_token_ids:
        fields["token_ids"] = tokens.tolist()
    return fields


def _openai_fields(message: Message) -> Message:
    """Return a message with only the fields that OpenAI's API has."""
    return {key: message[key] for key in ("role", "content", "reasoning_content", "tool_calls") if key in message}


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
    """Return a call with its arguments as a JSON string, as OpenAI's API gives them."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_malformed_call(
    message: Message, body: ChatBody, prompt: Prompt, constraint: Constraint, template: Template
) -> Message:
    """Return a call whose arguments are all that the policy wrote for it, which a client then fails to parse.

    To repair the call, or to sample it again, would reward a reply that the policy did not give.
    """
    written = message["content"].lstrip()
    opening = template.decode(constraint.after_reasoning or constraint.start).lstrip()
    name = body.named_function or _attempted_name(written, opening, prompt.tool_names)
    function = {"name": name, "arguments": written}
    call = {"id": call_id(len(prompt.messages), 0), "type": "function", "function": function}
    return message | {"content": "", "tool_calls": [call]}


def _attempted_name(written: str, opening: str, names: list[str]) -> str:
    """Return the word that a malformed call has where its forced opening leaves room for the name."""
    if len(names) == 1:  # then the opening holds it
        return names[0]
    for word in re.finditer(r"[\w.-]+", written):
        if word.end() > len(opening) or (word.end() == len(opening) and word[0] in names):
            return word[0]
    return "unnamed"


def served_text(body: Body, template: Template, reply: Reply, *, special_tokens: bool) -> str:
    """Return the reply's text. OpenAI leaves out the stop string, which ends in the last token."""
    text = template.decode(reply.without_stop_token, special_tokens=special_tokens)
    if reply.stop_reason == "length" or reply.has_stop_token:
        return text
    without_last_token = template.decode(reply.tokens[:-1], special_tokens=special_tokens)
    # The last token may complete a character, whose first bytes decode as the replacement character.
    last_token_start = len(without_last_token.rstrip("\N{REPLACEMENT CHARACTER}"))
    starts = [text.find(stop, max(0, last_token_start - len(stop) + 1)) for stop in body.stops]
    end = min((start for start in starts if start >= 0), default=len(text))
    return text[:end]

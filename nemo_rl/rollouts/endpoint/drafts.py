"""Reading a reply that is still being sampled.

A stream cannot take text back. So a draft holds only what the finished reply is sure to begin with, and leaves out an
ending that the next tokens may still turn into something else: half a character, a stop string, a mark or a call.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nemo_rl.data.chat.reasoning import CHANNEL_HEADERS, LONGEST_QUOTED_BLOCK
from nemo_rl.data.task import Message
from nemo_rl.data.template import Template
from nemo_rl.rollouts.dialogue import Dialogue, Prompt
from nemo_rl.rollouts.endpoint.bodies import ChatBody, TextBody
from nemo_rl.rollouts.endpoint.choices import Json, served_text
from nemo_rl.rollouts.episode_builder import RolloutContext
from nemo_rl.rollouts.reply import Reply

_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONTROL_MARK = re.compile(r"<\|[^<>]*(\|>|\Z)|<\Z")  # whole or begun, such as `<|channel|>`
_LONGEST_CLEANUP = len(" n ' t")  # of the texts from which some tokenizers remove a space
_AROUND_A_QUOTED_MARK = len('"\\" ')  # its quotes, a backslash, and the character that follows


class IncrementalDecoder:
    """Decodes a growing list of tokens. Each call costs only as much as the tokens that are new."""

    def __init__(self, template: Template, *, special_tokens: bool) -> None:
        self._template = template
        self._special_tokens = special_tokens
        self._removes_spaces = template.decode(template.encode(["a ."])[0]).endswith("a.")
        self._text = ""  # of the first `_done` tokens
        self._done = 0
        self._context = 0  # new tokens are decoded from here on, since alone they might lose their leading space

    def text(self, tokens: Sequence[int]) -> str:
        """Return the start of the tokens' text that no later token can change."""
        end = len(tokens)
        while end > self._done and self._may_be_in_a_run_of_bytes(tokens[end - 1]):
            end -= 1
        known = self._decode(tokens[self._context : self._done])
        new = self._decode(tokens[self._context : end])[len(known) :]
        if self._removes_spaces:  # it does so across tokens, so no text is ever done
            return new.rstrip(_HALF_A_CHARACTER)[:-_LONGEST_CLEANUP]
        if not new or new.endswith(_HALF_A_CHARACTER):
            return self._text + new.rstrip(_HALF_A_CHARACTER)
        self._text += new
        self._context = self._done
        self._done = end
        return self._text

    def _may_be_in_a_run_of_bytes(self, token: int) -> bool:
        """SentencePiece decodes its `<0xE2>` tokens by the run, and loses all of a run that ends within a character."""
        name = self._template.tokenizer.convert_ids_to_tokens(token) or ""
        is_skipped = not self._special_tokens and not self._decode([token])
        return is_skipped or bool(_BYTE_TOKEN.fullmatch(name))

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._template.decode(tokens, special_tokens=self._special_tokens) if tokens else ""


class TextDraft:
    """Reads the unfinished reply of a text completion."""

    def __init__(self, body: TextBody, template: Template) -> None:
        self._stops = body.stops
        self._decoder = IncrementalDecoder(template, special_tokens=False)

    def read(self, reply: Reply) -> dict[str, str]:
        """Return the `text` that is certain."""
        return {"text": _without_a_beginning_of(self._stops, self._decoder.text(reply.tokens))}

    def finish(self, reply: Reply, choice: Json) -> dict[str, str]:
        """Return the `text` of the finished reply, which is that of its `choice`."""
        return {"text": choice["text"]}


class ChatDraft:
    """Reads the unfinished reply of a chat. Calls are left for the end, as one that is malformed makes text of all."""

    def __init__(self, body: ChatBody, stage: RolloutContext, dialogue: Dialogue, prompt: Prompt) -> None:
        template = stage.renderer.template
        form = template.form
        self._body = body
        self._template = template
        self._replies = stage.replies
        self._dialogue = dialogue
        self._has_tools = bool(prompt.tools)
        self._prompt = replace(prompt, tools=None)  # so that calls are not parsed
        self._decoder = IncrementalDecoder(template, special_tokens=True)
        self._reasoning_marks = form.known_marks
        self._marks = [mark for marks in form.known_marks for mark in (marks.opener, marks.closer)]
        self._marks += filter(None, [form.before_content, form.after_content, *CHANNEL_HEADERS])
        self._answer_start: int | None = None  # in the reply's text, once some content is certain
        self._reasoning = ""  # before that

    def read(self, reply: Reply) -> dict[str, str]:
        """Return the `reasoning_content` and the `content` that are certain."""
        text = _without_a_beginning_of(self._body.stops, self._decoder.text(reply.tokens))
        for _ in range(2):  # the end of one mark may begin another, and the first cut then leaves a part of it
            text = _without_a_beginning_of(self._marks, text)
        text = self._without_a_quoted_mark(text)
        message = self._dialogue.message(self._prompt, reply, text)
        content = message["content"]
        if self._body.must_call or content.isspace():  # the space may be that before the reasoning
            content = ""
        elif self._has_tools:
            content = self._before_calls(content.lstrip()).rstrip()
        return self._fields(text, message | {"content": content})

    def finish(self, reply: Reply, choice: Json) -> dict[str, str]:
        """Return the `reasoning_content` and the `content` of the finished reply, given its `choice`."""
        return self._fields(served_text(self._body, self._template, reply, special_tokens=True), choice["message"])

    def _fields(self, text: str, message: Message) -> dict[str, str]:
        """Return the fields of the message that a text is read as. What has been content stays content.

        A mark after the answer's start makes reasoning of all before it, which is too late for a stream. That part
        stays in the content with its marks, so a client that sends the reply back is still understood.
        """
        reasoning_end = self._dialogue.reasoning_end(self._prompt, text)
        if self._answer_start is None:
            self._reasoning = message.get("reasoning_content", "")
            if message["content"]:
                self._answer_start = reasoning_end
            return {"reasoning_content": self._reasoning, "content": message["content"]}
        up_to_a_late_mark = self._template.form.unframed(text[self._answer_start : reasoning_end])
        if self._has_tools:
            up_to_a_late_mark = up_to_a_late_mark.lstrip()
        return {"reasoning_content": self._reasoning, "content": up_to_a_late_mark + message["content"]}

    def _without_a_quoted_mark(self, text: str) -> str:
        """Cut off a mark that follows a quote, until the text has shown whether the mark is only talked about."""
        for marks in self._reasoning_marks:
            block_length = len(marks.opener) + LONGEST_QUOTED_BLOCK + len(marks.closer)
            for mark, length in ((marks.opener, block_length), (marks.closer, len(marks.closer))):
                recent = max(0, len(text) - length - _AROUND_A_QUOTED_MARK)
                for quote in "`\"'":
                    if (start := text.find(quote + mark, recent)) >= 0:
                        return self._without_a_quoted_mark(text[:start])
        return text

    def _before_calls(self, content: str) -> str:
        """Return the content up to where a call may begin."""
        marks = self._replies.call_marks
        if not marks and content.startswith(("{", "[")):  # a call without marks is the whole reply
            return ""
        starts = [content.index(mark) for mark in marks if mark in content]
        if control_mark := _CONTROL_MARK.search(content):
            starts.append(control_mark.start())
        return _without_a_beginning_of(marks, content[: min(starts, default=None)])


def _without_a_beginning_of(strings: Iterable[str], text: str) -> str:
    """Cut off the longest ending of the text that more text could complete to one of these strings."""
    end = len(text)
    for string in strings:
        start = text.find(string[0], max(0, len(text) - len(string) + 1))
        while start >= 0 and not string.startswith(text[start:]):
            start = text.find(string[0], start + 1)
        if start >= 0:
            end = min(end, start)
    return text[:end]

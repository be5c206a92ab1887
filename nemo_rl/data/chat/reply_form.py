"""What a chat template writes around a reply's reasoning and content, learned by giving it small chats."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nemo_rl.data.chat import probes
from nemo_rl.data.chat.atoms import atoms, is_mark
from nemo_rl.data.chat.reasoning import (
    KNOWN_MARKS,
    REASONING_KEYS,
    THINK_TAGS,
    Marks,
    Split,
    is_balanced,
    split_reasoning,
    without_channel_headers,
)
from nemo_rl.data.task import Message

# Renders a chat, with a generation prompt or without. It returns "" if the template refuses the chat.
TryChat = Callable[[list[Message], bool], str]

_LONG_WORD = re.compile("[a-z]{4,}")
_REASONING_FIELDS = dict.fromkeys(REASONING_KEYS, probes.REASONING)


@dataclass(frozen=True)
class ReplyForm:
    """How one template writes replies."""

    marks: Marks  # the template's own, or else think tags
    known_marks: tuple[Marks, ...]  # all that a reply is searched for
    has_reasoning_field: bool  # it writes a message's `reasoning_content`, at least beside a call
    writes_marks: bool  # it writes reasoning marks even for a reply that has no reasoning
    may_begin_closed: bool  # a closer with no opener is its way to write no reasoning
    before_content: str  # such as the header of a channel
    after_content: str  # to the end of the turn
    inner_text: str  # between the reasoning and the content, where sampling must not stop

    @classmethod
    def learn(cls, render: TryChat, source: str, response_template: dict[str, Any] | None) -> "ReplyForm":
        """Find out how a template writes replies, by rendering one with reasoning and one without.

        `source` is the template's Jinja, and `response_template` is the tokenizer's, if it has one.
        """

        def after_question(*replies: Message) -> str:
            """Return what follows the user's question: these replies, or without any the generation prompt."""
            text = render([probes.ASKED, *replies], not replies)
            return text.rpartition(probes.QUESTION)[2]

        generation_prompt = after_question()
        plain_reply = after_question(probes.ANSWERED)
        before_plain, _, after_content = plain_reply.rpartition(probes.CONTENT)
        reasoned_reply = after_question(probes.ANSWERED | _REASONING_FIELDS)
        before_reasoning, reasoning, after_reasoning = reasoned_reply.partition(probes.REASONING)
        inner_text = after_reasoning.partition(probes.CONTENT)[0]

        known = (*_marks_in(response_template), *KNOWN_MARKS)
        before_content = _without_generation_prompt(before_plain, generation_prompt, known)
        if reasoning:
            marks = _written_marks(generation_prompt, before_reasoning, inner_text, before_content, known)
            has_reasoning_field = True
        else:
            marks = _marks_in_source(source, known)
            has_reasoning_field = probes.REASONING in after_question(probes.CALLED | _REASONING_FIELDS)
        if not marks.closer_is_shared:
            before_content = before_content.rpartition(marks.closer)[2].replace(marks.opener, "")

        without_reasoning = generation_prompt + before_plain
        return cls(
            marks=marks,
            known_marks=tuple(dict.fromkeys([marks, *known])),
            has_reasoning_field=has_reasoning_field,
            writes_marks=marks.opener in without_reasoning or marks.closer in without_reasoning,
            may_begin_closed=not is_balanced(before_plain, marks) and marks.closer in before_plain,
            before_content=before_content.strip(),
            after_content=after_content,
            inner_text=inner_text,
        )

    def split(self, text: str, prompt: str = "") -> Split:
        """Cut a reply where its reasoning ends."""
        return split_reasoning(text, prompt, self.known_marks)

    def unframed(self, text: str) -> str:
        """Return what follows the reasoning without the marks that the template itself puts around content."""
        if self.before_content and text.lstrip().startswith(self.before_content):
            text = text.lstrip().removeprefix(self.before_content)
        # Sampling may have stopped after any of the marks that end a turn, so look for the longest run of them.
        for length in range(len(self.after_content), 0, -1):
            ending = self.after_content[:length]
            if ending.rstrip().endswith(">") and text.endswith(ending):
                text = text.removesuffix(ending)
                break
        return without_channel_headers(text)

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether a generation prompt has opened the reasoning for the reply."""
        return prompt.rstrip().endswith(self.marks.opener)

    def trailing_marks(self, prompt: str) -> str:
        """Return the reasoning marks that end a generation prompt: an opener, a closer, both or neither."""
        rest = prompt
        for mark in (self.marks.closer, self.marks.opener):
            is_only_for_reasoning = mark == self.marks.opener or not self.marks.closer_is_shared
            if is_only_for_reasoning and rest.rstrip().endswith(mark):
                rest = rest.rstrip().removesuffix(mark)
        return prompt[len(rest) :]

    def without_empty_block(self, reply: str) -> str:
        """Remove the marks with which the template says that a reply has no reasoning."""
        opener = re.escape(self.marks.opener)
        closer = re.escape(self.marks.closer)
        found = re.match(rf"\s*(?:{opener}\s*{closer}|{opener}|{closer})\s*", reply)
        return reply[found.end() :] if found else reply


def _without_generation_prompt(before_content: str, generation_prompt: str, known: tuple[Marks, ...]) -> str:
    """Return what a template writes before a reply's content, less the generation prompt.

    A reply without reasoning may lack the opener with which that prompt ends. If it fits neither way, this is "".
    """
    headers = [generation_prompt]
    headers += [generation_prompt.partition(marks.opener)[0] for marks in known]
    for header in headers:
        if before_content.startswith(header):
            return before_content.removeprefix(header)
    return ""


def _marks_in_source(source: str, known: tuple[Marks, ...]) -> Marks:
    """Return the first known marks that a template's Jinja mentions, or else think tags."""
    for marks in known:
        distinctive = marks.opener if marks.closer_is_shared else marks.closer
        if distinctive in source:
            return marks
    return THINK_TAGS


def _written_marks(
    generation_prompt: str, before: str, inner: str, before_content: str, known: tuple[Marks, ...]
) -> Marks:
    """Return the reasoning marks in a rendered reply, which is `before`, the reasoning, `inner` and the content."""
    for marks in known:
        if before.rstrip().endswith(marks.opener) and inner.lstrip().startswith(marks.closer):
            return marks
    last_atom = "".join(atoms(before)[-1:])
    if before.startswith(generation_prompt) and before[len(generation_prompt) :].strip():
        opener = before[len(generation_prompt) :]
    elif (word := before.lower().rfind("think")) >= 0:  # the generation prompt has written it
        opener = before[max(0, before.rfind("<", 0, word)) :]
    elif before.strip() == generation_prompt.strip() and is_mark(last_atom):
        opener = last_atom
    else:
        opener = generation_prompt.removeprefix(before)
    closer = inner.strip()
    if closer != before_content.strip():
        closer = closer.removesuffix(before_content.strip()).strip()
    if not (opener.strip() and closer):
        return THINK_TAGS
    return _paired(opener.strip(), closer)


def _paired(opener: str, closer: str) -> Marks:
    """Return these as marks. A closer that is named after its opener, as `</reasoning>` is, ends nothing else."""
    opening_words = set(_LONG_WORD.findall(opener.lower()))
    closing_words = set(_LONG_WORD.findall(closer.lower()))
    is_named_after = is_mark(opener) and is_mark(closer) and not opening_words.isdisjoint(closing_words)
    return Marks(opener, closer, closer_is_shared=not (is_named_after or "think" in closer.lower()))


def _marks_in(response_template: dict[str, Any] | None) -> list[Marks]:
    """Return the reasoning marks that a tokenizer's response template declares, other than those that are known."""
    fields = (response_template or {}).get("fields", {})
    known_openers = {marks.opener for marks in KNOWN_MARKS}
    declared = []
    for key in REASONING_KEYS:
        if key not in fields:
            continue
        opener = fields[key].get("open")
        closer = fields[key].get("close")
        if not (isinstance(opener, str) and isinstance(closer, str)):
            continue
        opener = opener.strip()
        closer = closer.strip()
        if opener and closer and opener not in known_openers:
            declared.append(_paired(opener, closer))
    return declared

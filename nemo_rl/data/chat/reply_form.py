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

_THOUGHT = dict.fromkeys(REASONING_KEYS, probes.REASONING)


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
        """`source` is the template's Jinja, and `response_template` the tokenizer's, if it has one."""

        def after_question(*replies: Message) -> str:
            return render([probes.ASKED, *replies], not replies).rpartition(probes.QUESTION)[2]

        generation_prompt = after_question()
        before_plain, _, after_content = after_question(probes.ANSWERED).rpartition(probes.CONTENT)
        before_reasoning, reasoning, rest = after_question(probes.ANSWERED | _THOUGHT).partition(probes.REASONING)
        inner_text = rest.partition(probes.CONTENT)[0]
        known = (*_marks_in(response_template), *KNOWN_MARKS)
        headers = (generation_prompt, *(generation_prompt.partition(marks.opener)[0] for marks in known))
        before_content = next((before_plain.removeprefix(h) for h in headers if before_plain.startswith(h)), "")
        if reasoning:
            marks = _written_marks(generation_prompt, before_reasoning, inner_text, before_content, known)
        else:
            marks = next((m for m in known if (m.opener if m.closer_is_shared else m.closer) in source), THINK_TAGS)
        if not marks.closer_is_shared:
            before_content = before_content.rpartition(marks.closer)[2].replace(marks.opener, "")
        return cls(
            marks=marks,
            known_marks=tuple(dict.fromkeys([marks, *known])),
            has_reasoning_field=bool(reasoning) or probes.REASONING in after_question(probes.CALLED | _THOUGHT),
            writes_marks=marks.opener in generation_prompt + before_plain
            or marks.closer in generation_prompt + before_plain,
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
        endings = (self.after_content[:length] for length in range(len(self.after_content), 0, -1))
        closing = next((ending for ending in endings if ending.rstrip().endswith(">") and text.endswith(ending)), "")
        return without_channel_headers(text.removesuffix(closing))

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether a generation prompt has opened the reasoning for the reply."""
        return prompt.rstrip().endswith(self.marks.opener)

    def reasoning_cue(self, prompt: str) -> str:
        """Return the reasoning marks that end a generation prompt: an opener, a closer, both or neither."""
        rest = prompt
        for mark in (self.marks.closer, self.marks.opener):
            is_telling = mark == self.marks.opener or not self.marks.closer_is_shared
            if is_telling and rest.rstrip().endswith(mark):
                rest = rest.rstrip().removesuffix(mark)
        return prompt[len(rest) :]

    def without_empty_block(self, reply: str) -> str:
        """Remove the marks with which the template says that a reply has no reasoning."""
        opener = re.escape(self.marks.opener)
        closer = re.escape(self.marks.closer)
        found = re.match(rf"\s*(?:{opener}\s*{closer}|{opener}|{closer})\s*", reply)
        return reply[found.end() :] if found else reply


def _written_marks(
    generation_prompt: str, before: str, inner: str, before_content: str, known: tuple[Marks, ...]
) -> Marks:
    """Return the marks of a template that has written `before`, a reasoning, `inner` and a content."""
    for marks in known:
        if before.rstrip().endswith(marks.opener) and inner.lstrip().startswith(marks.closer):
            return marks
    if before.startswith(generation_prompt) and before[len(generation_prompt) :].strip():
        opener = before[len(generation_prompt) :]
    elif (word := before.lower().rfind("think")) >= 0:  # the generation prompt has written it
        opener = before[max(0, before.rfind("<", 0, word)) :]
    elif before.strip() == generation_prompt.strip() and is_mark(last := "".join(atoms(before)[-1:])):
        opener = last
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
    opening_words, closing_words = (set(re.findall("[a-z]{4,}", mark.lower())) for mark in (opener, closer))
    is_named_after = is_mark(opener) and is_mark(closer) and not opening_words.isdisjoint(closing_words)
    return Marks(opener, closer, closer_is_shared=not (is_named_after or "think" in closer.lower()))


def _marks_in(response_template: dict[str, Any] | None) -> list[Marks]:
    fields = (response_template or {}).get("fields", {})
    pairs = [(fields[key].get("open"), fields[key].get("close")) for key in REASONING_KEYS if key in fields]
    stripped = [(a.strip(), b.strip()) for a, b in pairs if isinstance(a, str) and isinstance(b, str)]
    known_openers = {marks.opener for marks in KNOWN_MARKS}
    return [_paired(opener, closer) for opener, closer in stripped if opener and closer and opener not in known_openers]

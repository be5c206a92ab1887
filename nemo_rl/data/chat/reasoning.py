"""Telling a reply's reasoning from what follows it, by the marks that model families put around reasoning."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nemo_rl.data.task import Message

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # data sets and templates use all three


class Marks(NamedTuple):
    """The text before and after a model's reasoning."""

    opener: str
    closer: str
    padding: str = ""  # between each mark and the reasoning
    gap: str = ""  # between the closer and the content
    closer_is_shared: bool = False  # it also ends other parts of a reply, so it says nothing without its opener

    def around(self, reasoning: str) -> str:
        """Return the reasoning as a block that the content can follow."""
        return f"{self.opener}{self.padding}{reasoning.strip()}{self.padding}{self.closer}{self.gap}"


THINK_TAGS = Marks("<think>", "</think>", padding="\n", gap="\n\n")
KNOWN_MARKS = (
    THINK_TAGS,
    Marks("[THINK]", "[/THINK]"),  # Mistral
    Marks("<|channel>thought", "<channel|>", padding="\n"),  # Gemma 4
    Marks("<|channel|>analysis<|message|>", "<|end|>", closer_is_shared=True),  # gpt-oss
    Marks("◁think▷", "◁/think▷"),  # Kimi-VL
    Marks("<seed:think>", "</seed:think>"),  # Seed-OSS
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
)
# In gpt-oss's format, each part of a reply after the reasoning begins with such a header.
CHANNEL_HEADERS = tuple(
    f"{end}{start}<|channel|>{channel}<|message|>"
    for end in ("<|end|>", "")
    for start in ("<|start|>assistant", "")
    for channel in ("final", "commentary")
)
_CHANNEL_HEADER = re.compile("|".join(map(re.escape, CHANNEL_HEADERS)))
LONGEST_QUOTED_BLOCK = 80  # characters between the marks of a block that is only talked about


class Split(NamedTuple):
    """A reply's text, cut where its reasoning ends."""

    reasoning: str
    rest: str  # empty if the reasoning never ends
    marks: Marks | None = None  # None if the reply has no reasoning block
    is_finished: bool = True


def split_reasoning(text: str, prompt: str = "", known: Sequence[Marks] = KNOWN_MARKS) -> Split:
    """Cut a sampled reply after its last reasoning block, which the prompt may have opened."""
    prompt = prompt.rstrip()
    splits = [
        _split_at(marks, text, is_open=prompt.endswith(marks.opener))
        for marks in known
        if marks.opener in text or marks.closer in text or prompt.endswith(marks.opener)  # most replies have none
    ]
    found = [split for split in splits if split is not None]
    return min(found, key=lambda split: len(split.rest), default=Split("", text))


def reasoning_and_content(text: str) -> tuple[str, str]:
    """Return the two parts of a reply of which neither the prompt nor the template is known."""
    split = split_reasoning(text)
    return split.reasoning, without_channel_headers(split.rest)


def without_channel_headers(text: str) -> str:
    """Return the text of a reply's channels, with a blank line between two."""
    if "<|channel|>" not in text:  # this is a hundred times as fast as the pattern
        return text
    return "\n\n".join(filter(None, _CHANNEL_HEADER.split(text)))


def reasoning_of(message: Message) -> str:
    """Return the reasoning that a message holds apart from its content."""
    given = (message.get(key) for key in REASONING_KEYS)
    return next((text for text in given if isinstance(text, str) and text.strip()), "")


def without_reasoning(message: Message) -> Message:
    """Return a message without any field that holds reasoning."""
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def mark_positions(marks: Marks, text: str) -> tuple[list[int], list[int]]:
    """Return where a text has the opener, and where the closer. A mark in backticks or quotes is only talked about."""
    if marks.opener not in text and marks.closer not in text:
        return [], []
    opener = re.escape(marks.opener)
    closer = re.escape(marks.closer)
    openers = []
    closers = []
    position = 0
    for found in re.finditer(f"{opener}|{closer}", text):
        start = found.start()
        if start < position:
            continue
        if start and (quoted := _quoted(opener, closer).match(text, start - 1)):
            position = quoted.end()
        elif found[0] == marks.opener:
            openers.append(start)
        else:
            closers.append(start)
    return openers, closers


def _quoted(opener: str, closer: str) -> re.Pattern[str]:
    """Return a pattern for a mark, or a short block such as `<think>...</think>`, between two quotes.

    The first quote must open and the second close. Many templates put nothing around the closer, so it can also stand
    between reasoning that ends with a quote or a code fence, and content that begins with one.
    """
    named = rf"(?:{opener}[^\n`]{{0,{LONGEST_QUOTED_BLOCK}}}?{closer}|{opener}|{closer})"
    in_backticks = rf"""(?<![A-Za-z0-9_`"')\]}}%])`{named}`(?!`)"""
    in_quotes = rf"""(?<![^\s(\[{{=,*/\\])(?P<quote>["']){named}\\?(?P=quote)(?!\w)"""
    return re.compile(f"{in_backticks}|{in_quotes}")


def is_balanced(text: str, marks: Marks) -> bool:
    """Whether each opener is followed by its closer before the next opener, and no closer stands alone."""
    openers, closers = mark_positions(marks, text)
    if len(openers) != len(closers):
        return False
    alternating = [position for block in zip(openers, closers, strict=True) for position in block]
    return alternating == sorted(alternating)


def _split_at(marks: Marks, text: str, *, is_open: bool) -> Split | None:
    """Cut a reply at these marks, or return None if it has no such block. `is_open` means the prompt opened one."""
    openers, closers = mark_positions(marks, text)
    has_opened = is_open or bool(openers)
    if not has_opened and (marks.closer_is_shared or not closers):
        return None
    last_opener = max(openers, default=-1)
    later_closers = [at for at in closers if at > last_opener]
    if not later_closers:
        return Split(_without_marks(text, marks), "", marks, is_finished=False)
    end = later_closers[0] if marks.closer_is_shared else later_closers[-1]
    return Split(_without_marks(text[:end], marks), text[end + len(marks.closer) :].lstrip(), marks)


def _without_marks(reasoning: str, marks: Marks) -> str:
    """Return reasoning without the marks inside it. A closer between two blocks becomes a line break."""
    openers, closers = mark_positions(marks, reasoning)
    cuts = [(at, marks.opener, "") for at in openers] + [(at, marks.closer, "\n") for at in closers]
    pieces = []
    start = 0
    for at, mark, replacement in sorted(cuts):
        pieces += [reasoning[start:at], replacement]
        start = at + len(mark)
    return "".join([*pieces, reasoning[start:]]).strip()

"""Writing one turn of a chat as a prompt and the reply to train on, and checking that the reply lost nothing.

The prompt is the one that the reply would be sampled from. To find the reply, the chat is rendered with a stamp, a
made-up word, at the end of every earlier message. Only text after the last stamp can become the reply, so no part of
another turn is ever trained.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

from nemo_rl.data.chat import probes
from nemo_rl.data.chat.reasoning import is_balanced, reasoning_of, without_reasoning
from nemo_rl.data.chat.structure import inline_reasoning, with_reasoning_apart
from nemo_rl.data.chat.variables import Variables
from nemo_rl.data.task import Message, Tool
from nemo_rl.data.template import Template, TemplateRefusal

_STAMP = re.compile(r"Qzstamp(\d+)zQ")
_WORD = re.compile(r"[A-Za-z0-9]+")
_WITHOUT_SPACES = dict.fromkeys(map(ord, " \t\r\n"))


class Unwritable(Exception):
    """The template cannot write a turn in a way that is right to train on. The message says why."""


class Turn(NamedTuple):
    """One reply of the assistant as text, with the prompt that it would be sampled from."""

    prompt: str
    reply: str  # with its end token
    omitted_roles: frozenset[str] = frozenset()  # of earlier messages that the template leaves out of the prompt


class ScoredChat(NamedTuple):
    """A whole chat as the text that a reward model reads."""

    text: str
    hides_reasoning: bool = False  # whether the template leaves out the last reply's reasoning


def write_turn(
    template: Template, messages: list[Message], tools: list[Tool] | None = None, variables: Variables | None = None
) -> Turn:
    """Return the last of these messages behind its prompt, or raise Unwritable or TemplateRefusal."""
    *history, message = messages
    prompt = template.render(history, tools, generation_prompt=True, variables=variables)
    writer = _ReplyWriter.after(history, template, tools, variables)
    parts = with_reasoning_apart(message, template.form)
    try:
        written = writer.write(message, parts)
    except _HeaderMissing:
        # Some templates write a turn wrongly in one place, as DeepSeek's do a second call, and rightly as the first.
        written = _ReplyWriter.after([probes.ASKED], template, tools, variables).write(message, parts)
    _check_reply(written, parts, template)
    prompt, reply = _divide_marks(prompt, written, template, has_reasoning=bool(reasoning_of(parts)))
    return Turn(prompt, reply, writer.omitted_roles)


def write_scored(
    template: Template, messages: list[Message], tools: list[Tool] | None = None, variables: Variables | None = None
) -> ScoredChat:
    """Return a whole chat as a reward model reads it, or raise Unwritable if its last reply would lose a part."""
    text = template.render(messages, tools, variables=variables)
    *history, message = messages
    if not history or message["role"] != "assistant":
        return ScoredChat(text)
    stamped, _ = _stamped(history)
    written = _after_the_last_stamp(template.render([*stamped, message], tools, variables=variables))
    parts = with_reasoning_apart(message, template.form)
    _check_content_and_calls(written, parts)
    return ScoredChat(text, hides_reasoning=not _contains(written, reasoning_of(parts)))


class _HeaderMissing(Unwritable):
    """A rendered reply does not begin with the template's own generation prompt."""

    def __init__(self) -> None:
        super().__init__("the chat template does not write a reply behind its own generation prompt")


@dataclass(frozen=True)
class _ReplyWriter:
    """Writes a reply after some stamped messages, and cuts off the header that the generation prompt has."""

    template: Template
    history: list[Message]
    tools: list[Tool] | None
    variables: Variables | None
    header: str  # from the last stamp to the end of the generation prompt, less its reasoning marks
    omitted_roles: frozenset[str]

    @classmethod
    def after(
        cls, history: list[Message], template: Template, tools: list[Tool] | None, variables: Variables | None
    ) -> "_ReplyWriter":
        """Make a writer of the reply that follows these messages."""
        stamped, stamped_positions = _stamped(history)
        prompt = template.render(stamped, tools, generation_prompt=True, variables=variables)
        omitted = stamped_positions - set(map(int, _STAMP.findall(prompt)))
        if not stamped_positions or max(stamped_positions) in omitted:
            raise Unwritable(f"the chat template leaves out the {history[-1]['role']} message before a reply")
        ending = _after_the_last_stamp(prompt)
        header = ending.removesuffix(template.form.trailing_marks(ending))
        omitted_roles = frozenset(history[position]["role"] for position in omitted)
        return cls(template, stamped, tools, variables, header, omitted_roles)

    def write(self, message: Message, parts: Message) -> str:
        """Return all that follows the header. `parts` is the message with its reasoning apart from its content."""
        form = self.template.form
        reasoning = reasoning_of(parts)
        if not reasoning:
            written = self._render(parts if form.writes_marks else message)
            if form.split(written).is_finished or not form.split(parts["content"]).is_finished:
                return written
            return form.marks.opener + form.marks.closer + form.without_empty_block(written)  # it left a block open
        with suppress(TemplateRefusal):
            written = self._render(message)
            split = form.split(written)
            if _contains(split.reasoning, reasoning) and _has_balanced_marks(written, self.template):
                return written
        # The template hides reasoning, which the model must write all the same.
        content = form.without_empty_block(self._render(without_reasoning(parts)))
        return self._reasoning_block(message, reasoning) + content

    def _reasoning_block(self, message: Message, reasoning: str) -> str:
        """Return the reasoning between marks, spaced as the row has it if those are the template's."""
        marks = self.template.form.marks
        content = message["content"].lstrip()
        split = inline_reasoning(content, self.template.form)
        if split and content.startswith(marks.opener) and not reasoning_of(message):
            return content.removesuffix(split.rest)
        return marks.around(reasoning)

    def _render(self, message: Message) -> str:
        """Return a reply as the template writes it, from the end of the header to its end token."""
        whole = self.template.render([*self.history, message], self.tools, variables=self.variables)
        reply = self._after_the_header(_after_the_last_stamp(whole))
        return self._cut_at_end_token(reply, message)

    def _after_the_header(self, ending: str) -> str:
        """Return the text after the last stamp without the header, or raise `_HeaderMissing`."""
        if ending.startswith(self.header):
            return ending[len(self.header) :]
        # A template's spacing often differs between the generation prompt and the turn.
        characters = map(re.escape, self.header.translate(_WITHOUT_SPACES))
        if found := re.match(r"\s*" + r"\s*".join(characters), ending):
            rest = ending[found.end() :]
            return rest.lstrip() if self.header[-1:].isspace() else rest
        raise _HeaderMissing

    def _cut_at_end_token(self, reply: str, message: Message) -> str:
        """Make a reply end where sampling would: at the first end token that the template itself writes."""
        template = self.template
        own_text = str(message)
        ends = []
        for end in template.end_texts:
            found = [match.end() for match in re.finditer(re.escape(end), reply)]
            quoted = own_text.count(end)  # these are the message's own text, and not the template's
            if len(found) > quoted:
                ends.append(found[quoted])
        if not ends:
            return reply + (template.stop_text or template.tokenizer.eos_token or "")
        rest = reply[min(ends) :].strip()
        # A line break or a second end token belongs to the turn, unlike the header that some templates always add.
        if not rest:
            return reply
        is_one_token = len(template.encode([rest])[0]) == 1
        if is_one_token and not self.header.rstrip().endswith(rest):
            return reply
        return reply[: min(ends)]


def _stamped(history: list[Message]) -> tuple[list[Message], set[int]]:
    """Return the messages with stamps at their ends, and the positions of those that have one."""
    # Earlier replies stay as they are, because templates treat an empty one beside a call differently.
    positions = {position for position, message in enumerate(history) if message["role"] != "assistant"}
    if not history[-1].get("tool_calls"):
        positions.add(len(history) - 1)
    stamped = list(history)
    for position in positions:
        message = history[position]
        stamped[position] = message | {"content": f"{message['content']}Qzstamp{position}zQ"}
    return stamped, positions


def _after_the_last_stamp(text: str) -> str:
    """Return what follows the last stamp in a rendered chat, or "" if it has none."""
    ends = [stamp.end() for stamp in _STAMP.finditer(text)]
    return text[ends[-1] :] if ends else ""


def _divide_marks(prompt: str, written: str, template: Template, *, has_reasoning: bool) -> tuple[str, str]:
    """Divide the reasoning marks between a generation prompt and a reply that may both have written them."""
    form = template.form
    prompt_marks = form.trailing_marks(prompt)
    if written.startswith(prompt_marks):
        return prompt, written[len(prompt_marks) :]
    is_open = form.opens_reasoning(prompt)
    if is_open and has_reasoning and written.lstrip().startswith(form.marks.opener):
        return prompt, written.lstrip().removeprefix(form.marks.opener).lstrip()
    if not is_open and not has_reasoning:
        return prompt, form.without_empty_block(written)
    # The prompt is for the other mode, thinking or not. The turn then stands as the template itself writes it.
    shared = commonprefix([prompt_marks, written])  # noqa: RUF071 (of characters, on purpose)
    opening = re.match(rf"\s*(?:{re.escape(form.marks.opener)}\s*)?", shared)
    kept = opening[0] if opening else ""
    return prompt.removesuffix(prompt_marks) + kept, written[len(kept) :]


def _check_reply(written: str, parts: Message, template: Template) -> None:
    """Raise Unwritable unless the text has all that the assistant wrote, with balanced marks."""
    if not _has_balanced_marks(written, template):
        raise Unwritable("the marks around a reply's reasoning are not balanced")
    if reasoning_of(parts):
        written = template.form.split(written).rest
    _check_content_and_calls(written, parts)


def _check_content_and_calls(written: str, parts: Message) -> None:
    """Raise Unwritable unless the text has the message's content, and the name and the arguments of each call."""
    calls = [call["function"] for call in parts.get("tool_calls") or ()]
    if not _contains(written, parts["content"]):
        if calls:
            raise Unwritable("the chat template has no form for a reply with both text and a call")
        raise Unwritable("the chat template leaves out part of a reply")
    names = Counter(function["name"] for function in calls)
    has_names = all(written.count(name) >= count for name, count in names.items())
    # Case is ignored, because JSON's true is Python's True.
    words = {word.lower() for call in calls for word in _first_and_last_words(call["arguments"])}
    lowered = written.lower() if calls else ""
    if not (has_names and all(word in lowered for word in words)):
        if len(calls) > 1:
            raise Unwritable("the chat template has no form for several calls in one reply")
        raise Unwritable("the chat template leaves out a call, or some of its arguments")


def _has_balanced_marks(written: str, template: Template) -> bool:
    """Whether every reasoning block in a written reply opens once and closes once."""
    form = template.form
    if not form.split(written).is_finished:
        return False
    if form.may_begin_closed and not form.without_empty_block(written).count(form.marks.closer):
        return True
    return all(is_balanced(written, marks) for marks in form.known_marks if not marks.closer_is_shared)


def _contains(text: str, part: str) -> bool:
    """Whether a rendering has a part of a message, however it is spaced."""
    return part.strip() in text or part.translate(_WITHOUT_SPACES) in text.translate(_WITHOUT_SPACES)


def _first_and_last_words(value: Any) -> Iterator[str]:
    """Yield the first and the last word of each key and value. No template's quoting or escaping changes those."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _first_and_last_words(item)
    elif value is not None:
        text = str(value)
        yield from _WORD.findall(text[:100])[:1]
        yield from _WORD.findall(text[-100:])[-1:]

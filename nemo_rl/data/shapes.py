"""Recognising a row as a task, a demonstration or a preference pair."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain
from os.path import commonprefix
from typing import Any

from nemo_rl.config.data import DataConfig
from nemo_rl.data.choice_numbers import ChoiceNumbers, numbers_in, whole_number
from nemo_rl.data.choices import RIGHT_CHOICE_KEYS, Choices
from nemo_rl.data.columns import (
    ANSWER_KEYS,
    accepted_answers,
    find,
    find_answer,
    has_column,
    is_blank,
    top_column,
    where,
)
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.files import Row
from nemo_rl.data.held_out import Question
from nemo_rl.data.media_rows import media_columns, placed, with_markers
from nemo_rl.data.messages import checked_text, to_messages, to_tools
from nemo_rl.data.prompt_columns import CHAT_KEYS, PROMPT_KEYS, REPLY_KEYS, Prompt, PromptBuilder
from nemo_rl.data.task import Chat, Example, Message, Task, Text
from nemo_rl.data.unused_columns import UnusedColumns
from nemo_rl.data.unwanted import ReplyLabels
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

SOLUTION_KEYS = ("solution", "answer", "extra_info.answer", *ANSWER_KEYS)

_CHAT_FIRST_KEYS = (*CHAT_KEYS, *PROMPT_KEYS)
_RESPONSE_KEYS = (*REPLY_KEYS, *SOLUTION_KEYS)
_CHOICE_ANSWER_KEYS = (*ANSWER_KEYS[:-1], *RIGHT_CHOICE_KEYS, "solution")
_SYSTEM_KEYS = ("system", "system_prompt")
_TOOL_KEYS = ("tools", "functions")


class DroppedRow(Exception):
    """A row of a known shape that cannot be used. It is left out and counted, and the message says why."""


def find_messages(row: Row, key: str | None) -> list[Message] | None:
    """Return the prompt as a chat that awaits the assistant's reply, or None if the row has none."""
    return _awaiting_reply(PromptBuilder(DataConfig(prompt_key=key)).build(row, PROMPT_KEYS).messages)


class Shapes:
    """Reads rows with `task`, `demonstration` or `pair`.

    Some things show only in a source as a whole, so its rows pass through `survey` first, and `finish` follows them.
    """

    def __init__(self, config: DataConfig, is_vision_model: bool) -> None:
        self.config = config
        self.is_vision_model = is_vision_model
        self.used: set[str] = set()  # options that took effect
        self._prompts = PromptBuilder(config)
        self._ignored = {name.strip().lower() for name in config.ignore_columns}
        self.never_seen = set(self._ignored)  # those of `data.ignore_columns` that no row has had
        self._numbers = ChoiceNumbers(config.choice_answer)
        self._labels = ReplyLabels(config.label_key)
        self._unused = UnusedColumns()

    def survey(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield a source's rows, ready to be read. If they have choices, first learn how the answers name them."""
        self._numbers = ChoiceNumbers(self.config.choice_answer, earlier=self._numbers)
        self._labels = ReplyLabels(self.config.label_key)
        self._unused = UnusedColumns()
        prepared = map(self.prepared, rows)
        for row in prepared:
            if self._prompts.choices(self._visible(row)):
                # A source may be readable only once, so the rest of it waits on disk.
                yield from DiskList(map(self._observe_answer, chain([row], prepared)))
            else:
                yield row

    def finish(self, source: str) -> None:
        """Check and report what all the rows of a source have shown."""
        self._labels.check()
        self._unused.report(source)

    def prepared(self, row: Row) -> Row:
        """Return the row with markers in place of its images and videos. A picture alone is a prompt too."""
        if not self.is_vision_model:
            return row
        row = with_markers(row, self.config)
        key = self.config.prompt_key
        placeholders = "".join(f"<{kind}>" * len(own) for kind, (_, own) in media_columns(row, self.config).items())
        if placeholders and has_column(row, key, PROMPT_KEYS) and find(row, key, PROMPT_KEYS)[1] is None:
            return Row(row.values | {key or "prompt": placeholders}, row.location)
        return row

    def task(self, row: Row, dataset: str) -> Task:
        """Read a prompt to sample from, and its answer if it has one."""
        values = row.values
        row = self._visible(row)
        # MBPP calls its prompt `text`, which in other rows is plain text.
        keys = (*PROMPT_KEYS, "text") if "test_list" in row.folded_names else PROMPT_KEYS
        prompt = self._prompts.build(row, keys)
        messages = _awaiting_reply(prompt.messages)
        if messages is None:
            if self._has_prompt_column(row):
                raise DroppedRow("the prompt is empty")
            raise _unknown(row, "there is no prompt", "data.prompt_key says which column holds it")
        answer = self._answer(row, prompt)
        chat = self._chat(row, prompt, messages, [])
        task = Task(chat.messages, answer, values, dataset, row.location, chat.tools)
        self._unused.observe(row, task, prompt.columns)
        return task

    def demonstration(self, row: Row, dataset: str) -> Example:
        """Read a conversation, a prompt with its response, or plain text."""
        config = self.config
        values = row.values
        row = self._visible(row)
        if not config.text_key:
            prompt = self._prompts.build(row, _CHAT_FIRST_KEYS)
            if chat := self._demonstrated_chat(row, prompt):
                return self._example((chat,), row, values, dataset, prompt.columns)
            has_reply = has_column(row, config.response_key, (*CHAT_KEYS, *_RESPONSE_KEYS, "answers"))
            if has_reply and self._has_prompt_column(row):
                raise DroppedRow("the prompt or the response is empty")
        if not (config.prompt_key or config.response_key):
            key, text = find(row, config.text_key, ("text",))
            if isinstance(text, str):
                plain = Text("", checked_text(text, where(row, key)))
                return self._example((plain,), row, values, dataset, {top_column(row, key)})
            if text is None and has_column(row, config.text_key, ("text",)):
                raise DroppedRow("the text is empty")
        raise _unknown(
            row,
            "there is no reply to train on",
            "set data.prompt_key and data.response_key to the columns of a prompt and its response, "
            "data.prompt_key alone to that of a conversation, or data.text_key to that of plain text",
        )

    def pair(self, row: Row, dataset: str) -> Example:
        """Read a chosen and a rejected response to one prompt."""
        values = row.values
        row = self._visible(row)
        advice = "set data.prompt_key, data.chosen_key and data.rejected_key to a pair's columns"
        columns = [(self.config.chosen_key, ("chosen",)), (self.config.rejected_key, ("rejected",))]
        found = [find(row, key, usual_keys) for key, usual_keys in columns]
        if not all(has_column(row, key, usual_keys) for key, usual_keys in columns):
            raise _unknown(row, "there is no chosen or no rejected response", advice)
        chosen, rejected = replies = [_reply(row, key, value) for key, value in found]
        if not (chosen and rejected):
            raise DroppedRow("the chosen or the rejected response is empty")
        reply_columns = {top_column(row, key) for key, _ in found}

        if _is_whole_chat(chosen) and _is_whole_chat(rejected):  # the prompt is what they have in common
            prompt = Prompt()
            shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), 0)
            chats = [self._chat(row, prompt, reply[:shared], reply[shared:]) for reply in replies]
        else:
            prompt = self._prompts.build(row, PROMPT_KEYS)
            if messages := _awaiting_reply(prompt.messages):
                chats = [self._chat(row, prompt, messages, reply) for reply in replies]
            elif self._has_prompt_column(row):
                raise DroppedRow("the prompt is empty")
            elif len(chosen) == len(rejected) == 1 and (texts := _fork(chosen[0]["content"], rejected[0]["content"])):
                return self._example(texts, row, values, dataset, reply_columns)
            else:
                raise _unknown(row, "there is no prompt, and the two texts do not begin with one", advice)
        if not all(chat.turns for chat in chats):
            raise DroppedRow("chosen or rejected has no reply of its own")
        return self._example(tuple(chats), row, values, dataset, prompt.columns | reply_columns)

    def stated_answer(self, row: Row) -> Any | None:
        """Return the answer in a row's own columns, also if it has no prompt. Its reply does not count as one."""
        row = self._visible(row)
        return self._stated_answer(row, self._prompts.build(row, PROMPT_KEYS))[1]

    def question(self, row: Row, record: Task | Example) -> Question:
        """Return what a row asks, however it is read. Every algorithm then holds out the same rows."""
        side = record.alternatives[0] if isinstance(record, Example) else Chat(record.messages)
        if isinstance(side, Text):
            text = side.context or side.continuation
            return Question(text, [[text]])
        row = self._visible(row)
        messages = self._prompts.build(row, _CHAT_FIRST_KEYS, for_template=False).messages
        if not messages:
            messages = [message for message in side.messages if message["role"] != "system"]
        asked = [message for message in messages if message["role"] != "assistant"]
        media = [entries for _, entries in media_columns(row, self.config).values()] if self.is_vision_model else []

        # A system message or a picture is no turn of its own: it sets the turn after it apart from the same words.
        turns = []
        pending = [entries[0] for entries in media]
        for message in asked:
            pending.append(message["content"])
            if message["role"] != "system":
                turns.append(pending)
                pending = []
        return Question([message["content"] for message in asked] + media, turns or [pending or [""]])

    def _visible(self, row: Row) -> Row:
        """Return the row without `data.ignore_columns`."""
        if not self._ignored or self._ignored.isdisjoint(row.folded_names):
            return row
        self.never_seen -= row.folded_names
        kept = {name: value for name, value in row.values.items() if name.strip().lower() not in self._ignored}
        return Row(kept, row.location)

    def _has_prompt_column(self, row: Row) -> bool:
        return self._prompts.is_all_template or has_column(row, self.config.prompt_key, PROMPT_KEYS)

    def _right_choice(self, row: Row) -> tuple[str, Any]:
        """Return the column that says which of the row's choices is right, and its value."""
        if self.config.response_key and not self.config.answer_key:
            key, value = find(row, None, [self.config.response_key])
            if whole_number(value) is not None:
                return key, value
        keys = [self.config.answer_key] if self.config.answer_key else [*_CHOICE_ANSWER_KEYS, *REPLY_KEYS]
        for key in keys:
            value = find(row, None, [key])[1]
            is_verdict_on_reply = key in ("label", "correct") and isinstance(value, bool) and not self.config.answer_key
            is_withheld = key == "label" and whole_number(value) == -1  # as in the test splits on the Hub
            if value is not None and not (is_verdict_on_reply or is_withheld):
                return key, value
        return "", None

    def _observe_answer(self, row: Row) -> Row:
        visible = self._visible(row)
        choices = self._prompts.choices(visible)
        key, answer = self._right_choice(visible)
        if choices and choices.texts and answer is not None:
            self._numbers.observe(answer, choices, where(row, key))
        return row

    def _as_letter(self, row: Row, key: str, value: Any, choices: Choices | None) -> Any:
        """Return a column's value, or the letter of the right choice if the value is its index."""
        if choices and isinstance(value, list) and all(item in choices.labels for item in value):
            return ", ".join(value) or None  # all of them are right, whereas a list would accept any one
        if not choices or not numbers_in(value) or key != self._right_choice(row)[0]:
            return value
        self.used.add("choice_answer")
        return self._numbers.resolve(value, choices, where(row, key))

    def _answer(self, row: Row, prompt: Prompt) -> Any | None:
        key, answer = self._stated_answer(row, prompt)
        if answer is None and not self.config.answer_key:
            key, answer = self._demonstrated_answer(row, prompt)
            if answer is not None and self._is_unwanted(row, prompt, key, answer):
                return None
        if answer is not None:
            self._take_as_target(row, prompt, key)
        return answer

    def _stated_answer(self, row: Row, prompt: Prompt) -> tuple[str, Any | None]:
        """Return the column that holds the answer, and the answer."""
        key, value = find(row, self.config.answer_key, ANSWER_KEYS)
        if prompt.choices:
            right_key, right = self._right_choice(row)
            if right_key not in REPLY_KEYS or whole_number(right) is not None:
                key = right_key
                value = right
        if value is not None:
            return key, self._as_letter(row, key, find_answer(row, key), prompt.choices)
        if not self.config.answer_key and (accepted := accepted_answers(row)):
            return "answers", accepted[0] if len(accepted) == 1 else accepted
        return key, None

    def _demonstrated_answer(self, row: Row, prompt: Prompt) -> tuple[str, str | None]:
        """Return the column with the row's own reply to this prompt, and that reply."""
        reply_key, value = find(row, None, REPLY_KEYS)
        reply = _reply(row, reply_key, value)
        if reply and not _is_whole_chat(reply):
            return reply_key, reply[-1]["content"] or None
        chat_key, value = find(row, None, CHAT_KEYS)
        conversation = [] if value is None else to_messages(value, "user", where(row, chat_key))
        for key, chat in (("", prompt.written), (reply_key, reply), (chat_key, conversation)):
            for messages in (prompt.messages, prompt.written):
                position = _position_after(chat, _awaiting_reply(messages) or [])
                if position and position in Chat(chat).turns:
                    return key, chat[position]["content"] or None
        return "", None

    def _demonstrated_chat(self, row: Row, prompt: Prompt) -> Chat | None:
        named_key = self.config.response_key
        messages = list(prompt.messages)
        ends_with_reply = bool(messages) and messages[-1]["role"] == "assistant"
        key = ""
        reply: list[Message] = []
        if named_key or not ends_with_reply:
            key, reply = self._response(row, prompt)
        if _is_whole_chat(reply):
            prompt.history_length = 0
            messages = reply
            reply = []
        if not messages or (named_key and not reply and messages[-1]["role"] != "assistant"):
            return None
        while reply and messages and messages[-1]["role"] == "assistant":  # the named response takes its place
            messages.pop()
        chat = self._chat(row, prompt, messages, reply) if reply else self._chat(row, prompt, [], messages)
        if not chat.turns or (prompt.history_length and not reply):  # the replies of a history are only context
            return None
        if self._is_unwanted(row, prompt, key, chat.messages[-1]["content"]):
            raise DroppedRow(f"the column {self._labels.column(row)!r} marks the reply as a bad one")
        self._take_as_target(row, prompt, key)
        return chat

    def _response(self, row: Row, prompt: Prompt) -> tuple[str, list[Message]]:
        """Return the column of the response to train on, and its messages."""
        named_key = self.config.response_key
        key, value = find(row, named_key, _RESPONSE_KEYS)
        if value is None and not named_key and prompt.choices:
            key, value = self._right_choice(row)
        if key.lower() == "answers" or (value is None and not named_key):
            if accepted := accepted_answers(row):
                key = "answers"
                value = accepted[0]
            elif isinstance(value, dict):  # SQuAD's question that has no answer
                value = None
        return key, _reply(row, key, self._as_letter(row, key, value, prompt.choices))

    def _is_unwanted(self, row: Row, prompt: Prompt, reply_key: str, reply: str) -> bool:
        """Whether the row's label marks this reply as a bad one."""
        column = self._labels.column(row)
        if not column:
            return False
        if self.config.label_key:
            self.used.add("label_key")
        elif column == "label":
            # A label does not judge an answer or a chosen response, and it may itself be the answer.
            is_answer = "label" in (reply_key.lower(), (self.config.answer_key or "").lower())
            is_right_choice = prompt.choices is not None and self._right_choice(row)[0] == "label"
            is_verdict = isinstance(find(row, column, ())[1], bool)
            is_reference = reply_key in ("chosen", "answers") or (reply_key in SOLUTION_KEYS and not is_verdict)
            if is_answer or is_right_choice or is_reference or column in prompt.columns:
                return False
        prompt.columns.add(top_column(row, column))
        return self._labels.is_unwanted(row, reply)

    def _take_as_target(self, row: Row, prompt: Prompt, key: str) -> None:
        """Note that this column holds the answer or the response, which the template must not give away by accident."""
        prompt.columns.add(top_column(row, key))
        template = self._prompts.template
        if template is None or key.lower() not in [column.lower() for column in template.columns]:
            return
        # A `target` is often a part of the question, as the number to reach is in Countdown.
        if key not in (self.config.answer_key, self.config.response_key, "target"):
            raise UserError(
                f"{row.location}: data.prompt_template names {{{key}}}, which would show the model what it should "
                f"write. To keep the braces as text, write {{{{{key}}}}}. If you mean it, also name that column in "
                "data.answer_key, or for SFT in data.response_key."
            )

    def _example(
        self, sides: tuple[Chat | Text, ...], row: Row, values: dict[str, Any], dataset: str, columns: set[str]
    ) -> Example:
        if isinstance(sides[0], Text) and self.is_vision_model and media_columns(row, self.config):
            raise UserError(f"{row.location}: plain text cannot hold an image or a video; give the row a prompt")
        example = Example(sides, values, dataset, row.location)
        self._unused.observe(row, example, columns)
        return example

    def _chat(self, row: Row, prompt: Prompt, context: list[Message], rest: list[Message]) -> Chat:
        """Make a chat with the template, the system message, the media and the tools. `context` is not trained."""
        messages = [*context, *rest]
        wrapped = self._prompts.wrap(messages, row, prompt.history_length)
        if wrapped or (self._prompts.is_all_template and prompt.messages):
            self.used.add("prompt_template")
        has_system = any(message["role"] == "system" for message in messages)
        opening = [] if has_system else self._system(row, prompt)
        key, tools = find(row, None, _TOOL_KEYS)
        prompt.columns.add(key)
        messages = self._with_media(opening + (wrapped or messages), row, prompt)
        return Chat(messages, len(opening) + len(context), to_tools(tools, where(row, key)))

    def _system(self, row: Row, prompt: Prompt) -> list[Message]:
        key, system = find(row, None, _SYSTEM_KEYS)
        prompt.columns.add(key)
        if system is None and self.config.system_prompt is not None:
            system = self.config.system_prompt
            self.used.add("system_prompt")
        return [] if system is None else to_messages(system, "system", where(row, key))

    def _with_media(self, messages: list[Message], row: Row, prompt: Prompt) -> list[Message]:
        columns = media_columns(row, self.config)
        self.used.update(f"{kind}_key" for kind in columns)
        prompt.columns.update(top_column(row, name) for name, _ in columns.values())
        if self.is_vision_model:
            return placed(messages, row, self.config)
        for kind, (name, _) in columns.items():
            is_needed = getattr(self.config, f"{kind}_key") or any(f"<{kind}>" in m["content"] for m in messages)
            advice = "" if is_needed else f". To do without them, set data.ignore_columns=[{top_column(row, name)}]."
            raise UserError(
                f"{where(row, name)}: this holds the prompt's {kind}s, and the model reads only text{advice}"
            )
        return messages


def _awaiting_reply(messages: list[Message]) -> list[Message] | None:
    """Return the messages without the assistant's at their end, or None if nothing is asked."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return None if all(is_blank(message["content"]) for message in messages[:end]) else messages[:end]


def _position_after(chat: list[Message], prompt: list[Message]) -> int:
    """Return where a chat goes on after this prompt, or 0 if it does not hold the prompt."""
    if chat[: len(prompt)] == prompt:
        return len(prompt)
    return chat.index(prompt[-1]) + 1 if prompt[-1] in chat else 0


def _reply(row: Row, key: str, value: Any) -> list[Message]:
    if isinstance(value, int | float):  # a spreadsheet's or a table's 14.0 is the answer 14
        value = str(value).removesuffix(".0")
    return [] if value is None else to_messages(value, "assistant", where(row, key))


def _is_whole_chat(reply: list[Message]) -> bool:
    return bool(reply) and reply[0]["role"] != "assistant"


def _fork(*texts: str) -> tuple[Text, ...]:
    """Split two texts into what they both begin with, up to a word's end, and their own endings."""
    shared = commonprefix(texts)  # noqa: RUF071 (of characters, on purpose)
    context = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip() or shared
    return tuple(Text(context, text[len(context) :]) for text in texts) if context else ()


def _unknown(row: Row, problem: str, advice: str) -> UserError:
    return UserError(f"{row.location}: {problem}. The row has {list(row.values)}; {advice}.")

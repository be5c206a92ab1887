"""Parsing a row, in any of the usual formats, as a task (RL), a demonstration (SFT) or preferences (DPO and KTO).

The parts of a row are found elsewhere: the prompt in `prompt_columns`, the answer or the response in `answers`, and
the system message, the media and the tools in `chat_builder`. This module decides how they fit together.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from os.path import commonprefix
from typing import Any

from nemo_rl.config.data import GYM_REQUEST, DataConfig
from nemo_rl.data.answers import RESPONSE_KEYS, AnswerReader, reply_messages
from nemo_rl.data.chat_builder import ChatBuilder
from nemo_rl.data.columns import find, has_column, is_blank, top_column, where
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.files import RawRow
from nemo_rl.data.gym_rows import as_plain_row
from nemo_rl.data.media_rows import has_media, media_columns, with_markers
from nemo_rl.data.messages import awaiting_reply, checked_text, is_whole_chat
from nemo_rl.data.prompt_columns import CHAT_KEYS, PROMPT_KEYS, REPLY_KEYS, Prompt, PromptBuilder
from nemo_rl.data.questions import Question
from nemo_rl.data.sampled_chat import SAMPLED_CHAT, read_sampled_chat
from nemo_rl.data.task import Chat, Example, Message, Task, Text
from nemo_rl.data.unused_columns import UnusedColumns
from nemo_rl.errors import UserError

_CHAT_FIRST_KEYS = (*CHAT_KEYS, *PROMPT_KEYS)
_LABEL_ADVICE = "set data.prompt_key, data.response_key and data.label_key to their columns"
_PAIR_ADVICE = "set data.prompt_key, data.chosen_key and data.rejected_key to a pair's columns"


class DroppedRow(Exception):
    """A row in a known format that cannot be used. It is left out and counted, and the message says why."""


def find_messages(row: RawRow, key: str | None) -> list[Message] | None:
    """Return the prompt as a chat that awaits the assistant's reply, or None if the row has none."""
    prompt = PromptBuilder(DataConfig(prompt_key=key)).build(row, PROMPT_KEYS)
    return awaiting_reply(prompt.messages)


class RowParser:
    """Parses rows with `task`, `demonstration`, `pair` or `labelled`.

    Each of those raises `DroppedRow` for a row that is only empty or unwanted, and `UserError` for a row whose
    format is not known. Some things can be told only from a whole data set, so its rows pass through `survey` first,
    and `finish` is called after the last.

    Example:
        parser = RowParser(config, is_vision_model=False)
        tasks = [parser.task(row, "gsm8k") for row in parser.survey(rows)]
        parser.finish("gsm8k")
    """

    def __init__(
        self,
        config: DataConfig,
        is_vision_model: bool,
        why_no_images: str | None = None,
        hint_columns: Iterable[str] = (),
    ) -> None:
        self.config = config
        self.is_vision_model = is_vision_model
        self._why_no_images = why_no_images  # as in `Template`
        self._hint_columns = list(hint_columns)  # which a teacher reads
        self.used_options: set[str] = set()  # the options of the `data` section that have taken effect
        self._ignored_columns = {name.strip().lower() for name in config.ignore_columns}
        self.unseen_ignored_columns = set(self._ignored_columns)  # those that no row has had so far
        self._prompts = PromptBuilder(config)
        self._answers = AnswerReader(config, self._prompts.template, self.used_options)
        self._chats = ChatBuilder(config, self._prompts, is_vision_model, self.used_options)
        self._unused_columns = UnusedColumns()

    def survey(self, rows: Iterable[RawRow]) -> Iterator[RawRow]:
        """Start a data set, and yield its rows ready to be parsed.

        From the first multiple-choice row on, all rows are looked at before any is yielded, because together they
        show whether the answers count the choices from 0 or from 1.
        """
        self._answers.start_dataset()
        self._unused_columns = UnusedColumns()
        remaining = map(self._with_media_markers, rows)
        for row in remaining:
            if self.has_choices(row):
                # A data set may be readable only once, so the rest of it waits on disk.
                yield from DiskList(map(self._observe_choices, chain([row], remaining)))
            else:
                yield row

    def finish(self, dataset_name: str) -> None:
        """End a data set: refuse labels that are ambiguous, and warn of text columns that were not used."""
        self._answers.finish_dataset()
        self._unused_columns.report(dataset_name)

    def task(self, row: RawRow, dataset: str) -> Task:
        """Parse a prompt to sample from, and its answer if it has one."""
        visible = self._visible(row)
        # MBPP calls its prompt `text`, which in other rows is plain text.
        prompt_keys = (*PROMPT_KEYS, "text") if "test_list" in visible.folded_names else PROMPT_KEYS
        prompt = self._prompts.build(visible, prompt_keys)
        messages = awaiting_reply(prompt.messages)
        if messages is None:
            if self._has_prompt_column(visible):
                raise DroppedRow("the prompt is empty")
            raise _unknown_format(visible, "there is no prompt", "data.prompt_key says which column holds it")
        self._check_form(visible, prompt)
        answer = self._answers.reference_answer(visible, prompt)
        chat = self._chats.build(visible, prompt, context=messages, trained=[])
        task = Task(chat.messages, answer, row.values, dataset, row.location, chat.tools, chat.variables)
        self._unused_columns.observe(visible, task, prompt.columns)
        return task

    def demonstration(self, row: RawRow, dataset: str) -> Example:
        """Parse a conversation, a prompt with its response, or plain text."""
        config = self.config
        visible = self._visible(row)
        if not config.text_key:
            prompt, chat, reply_key = self._prompt_and_reply(visible)
            if chat:
                if self._answers.is_unwanted(visible, prompt, reply_key, chat.messages[-1]["content"]):
                    raise DroppedRow(f"the column {self._answers.label_column(visible)!r} marks the reply as a bad one")
                self._answers.use_as_target(visible, prompt, reply_key)
                return self._example((chat,), row, dataset, prompt.columns)
            has_reply_column = has_column(visible, config.response_key, (*CHAT_KEYS, *RESPONSE_KEYS, "answers"))
            if has_reply_column and self._has_prompt_column(visible):
                raise DroppedRow("the prompt or the response is empty")
        if not (config.prompt_key or config.response_key):
            key, text = find(visible, config.text_key, ("text",))
            if isinstance(text, str):
                plain = Text(context="", continuation=checked_text(text, where(visible, key)))
                return self._example((plain,), row, dataset, {top_column(visible, key)})
            if text is None and has_column(visible, config.text_key, ("text",)):
                raise DroppedRow("the text is empty")
        raise _unknown_format(
            visible,
            "there is no reply to train on",
            "set data.prompt_key and data.response_key to the columns of a prompt and its response, "
            "data.prompt_key alone to that of a conversation, or data.text_key to that of plain text",
        )

    def pair(self, row: RawRow, dataset: str) -> Example:
        """Parse a chosen and a rejected response to one prompt."""
        visible = self._visible(row)
        chosen, rejected, reply_columns = self._chosen_and_rejected(visible)

        if is_whole_chat(chosen) and is_whole_chat(rejected):  # the prompt is what the two have in common
            prompt = Prompt()
            shared = _first_difference(chosen, rejected)
            context = chosen[:shared]
            replies = (chosen[shared:], rejected[shared:])
        else:
            prompt = self._prompts.build(visible, PROMPT_KEYS)
            self._check_form(visible, prompt)
            context = awaiting_reply(prompt.messages) or []
            replies = (chosen, rejected)
            if not context:
                return self._example(self._plain_text_pair(visible, chosen, rejected), row, dataset, reply_columns)

        chats = tuple(self._chats.build(visible, prompt, context=context, trained=reply) for reply in replies)
        if not all(chat.turns for chat in chats):
            raise DroppedRow("chosen or rejected has no reply of its own")
        return self._example(chats, row, dataset, prompt.columns | reply_columns)

    def labelled(self, row: RawRow, dataset: str) -> Example:
        """Parse a response with a label that says whether it is good. A pair counts as a good and a bad one."""
        config = self.config
        visible = self._visible(row)
        if self._is_pair(visible):
            return self.pair(row, dataset)
        prompt, chat, reply_key = self._prompt_and_reply(visible)
        has_reply_column = has_column(visible, config.response_key, (*CHAT_KEYS, *RESPONSE_KEYS))
        if not chat and has_reply_column and self._has_prompt_column(visible):
            raise DroppedRow("the prompt or the response is empty")
        if not chat:
            raise _unknown_format(visible, "there is no response with a label", _LABEL_ADVICE)
        is_good = self._answers.is_good(visible, prompt)
        if reply_key and reply_key.lower() == self._answers.label_column(visible).lower():
            raise _unknown_format(visible, "there is a label, and no response", _LABEL_ADVICE)
        self._answers.use_as_target(visible, prompt, reply_key)
        chat = replace(chat, start=max(chat.start, _last_question(chat)))  # a label is that of the last reply
        return replace(self._example((chat,), row, dataset, prompt.columns), is_rejected=not is_good)

    def stated_answer(self, row: RawRow) -> Any | None:
        """Return the answer in a row's own columns, also if it has no prompt. Its reply does not count as one."""
        visible = self._visible(row)
        _, answer = self._answers.stated_answer(visible, self._prompts.build(visible, PROMPT_KEYS))
        return answer

    def question(self, row: RawRow, record: Task | Example) -> Question:
        """Return what a row asks, whichever way it was parsed, so that every algorithm holds out the same rows."""
        parsed = record.alternatives[0] if isinstance(record, Example) else Chat(record.messages)
        if isinstance(parsed, Text):
            return Question.of_text(parsed.context or parsed.continuation)
        visible = self._visible(row)
        messages = self._prompts.build(visible, _CHAT_FIRST_KEYS, for_template=False).messages
        if not messages:
            messages = [message for message in parsed.messages if message["role"] != "system"]
        media = []
        if self.is_vision_model:
            media = [markers for _, markers in media_columns(visible, self.config).values()]
        return Question.of_chat(messages, media)

    def has_choices(self, row: RawRow) -> bool:
        """Return whether this is a multiple-choice row, whose answer only its whole data set explains."""
        return bool(self._prompts.choices(self._visible(row)))

    def has_media(self, row: RawRow) -> bool:
        """Return whether the model would be shown an image or a video for this row."""
        return has_media(self._visible(row), self.config)

    def _with_media_markers(self, row: RawRow) -> RawRow:
        """Return the row with markers in place of its images and videos. A picture alone is a prompt too."""
        if self._why_no_images and self.has_media(row):
            raise UserError(
                f"{row.location}: the row has an image or a video, and {self._why_no_images} "
                "To do without a column of them, name it in data.ignore_columns."
            )
        if not self.is_vision_model:
            return row
        row = with_markers(row, self.config)
        placeholders = ""
        for kind, (_, markers) in media_columns(row, self.config).items():
            placeholders += f"<{kind}>" * len(markers)
        key = self.config.prompt_key
        if placeholders and has_column(row, key, PROMPT_KEYS):
            _, prompt = find(row, key, PROMPT_KEYS)
            if prompt is None:
                return replace(row, values=row.values | {key or "prompt": placeholders})
        return row

    def _observe_choices(self, row: RawRow) -> RawRow:
        visible = self._visible(row)
        self._answers.observe_choices(visible, self._prompts.choices(visible))
        return row

    def _visible(self, row: RawRow) -> RawRow:
        """Return the row without `data.ignore_columns`. The model never sees those, though a reward can."""
        if self.config.prompt_key == GYM_REQUEST:
            return as_plain_row(row)
        if not self._ignored_columns or self._ignored_columns.isdisjoint(row.folded_names):
            return row
        self.unseen_ignored_columns -= row.folded_names
        kept = {name: value for name, value in row.values.items() if name.strip().lower() not in self._ignored_columns}
        return RawRow(kept, row.location)

    def _is_pair(self, row: RawRow) -> bool:
        """Whether a row of KTO's data is a pair. In a table of both kinds, every row has the columns of both."""
        config = self.config
        if config.chosen_key or config.rejected_key:
            return True
        if config.response_key or config.label_key:
            return False
        if not all(has_column(row, None, [key]) for key in ("chosen", "rejected")):
            return False
        if not self._answers.label_column(row):
            return True
        reply_key, _ = find(row, None, REPLY_KEYS)
        return reply_key == "chosen" and find(row, None, ["rejected"])[1] is not None

    def _has_prompt_column(self, row: RawRow) -> bool:
        return self._prompts.is_all_template or has_column(row, self.config.prompt_key, PROMPT_KEYS)

    def _check_form(self, row: RawRow, prompt: Prompt) -> None:
        """Refuse a prompt that is text, if `data.require_messages` is set."""
        if prompt.is_text and self.config.require_messages:
            raise UserError(
                f"{row.location}: the prompt is text, and data.require_messages is set. Set it to false to make the "
                "text a user's message, and add policy.chat_template=plain to keep it bare, as TRL does."
            )

    def _prompt_and_reply(self, row: RawRow) -> tuple[Prompt, Chat | None, str]:
        """Return the row's prompt, and then what `_chat_with_reply` does."""
        if is_blank(row.values.get(SAMPLED_CHAT)) or self.config.response_key not in (None, "response"):
            prompt = self._prompts.build(row, _CHAT_FIRST_KEYS)
            return prompt, *self._chat_with_reply(row, prompt)
        prompt = Prompt(choices=self._prompts.choices(row), columns={SAMPLED_CHAT})
        messages = read_sampled_chat(row)
        if messages is None:
            raise DroppedRow("the response is empty")
        return prompt, self._chats.complete(row, prompt, messages), "response"

    def _chat_with_reply(self, row: RawRow, prompt: Prompt) -> tuple[Chat | None, str]:
        """Return the row as a chat with a reply to train on, and the reply's column if it has one of its own.

        The chat is None if the row lacks the prompt or the reply.
        """
        named_key = self.config.response_key
        messages = list(prompt.messages)
        reply_key = ""
        reply: list[Message] = []
        if named_key or not _ends_with_reply(messages):
            reply_key, reply = self._answers.response(row, prompt)
        if is_whole_chat(reply):  # the response's column has the prompt too
            prompt.history_length = 0
            messages = reply
            reply = []
        if not messages:
            return None, reply_key

        if reply:
            self._check_form(row, prompt)
            while _ends_with_reply(messages):  # the response's column replaces the conversation's last reply
                messages.pop()
            chat = self._chats.build(row, prompt, context=messages, trained=reply)
        elif named_key and not _ends_with_reply(messages):
            return None, reply_key
        else:
            chat = self._chats.build(row, prompt, context=[], trained=messages)
            if prompt.history_length:  # the replies of a history are only context
                return None, reply_key
        return (chat if chat.turns else None), reply_key

    def _chosen_and_rejected(self, row: RawRow) -> tuple[list[Message], list[Message], set[str]]:
        """Return the messages of the chosen and of the rejected response, and the names of their columns."""
        config = self.config
        chosen_key, chosen_value = find(row, config.chosen_key, ["chosen"])
        rejected_key, rejected_value = find(row, config.rejected_key, ["rejected"])
        if not (has_column(row, config.chosen_key, ["chosen"]) and has_column(row, config.rejected_key, ["rejected"])):
            raise _unknown_format(row, "there is no chosen or no rejected response", _PAIR_ADVICE)
        chosen = reply_messages(row, chosen_key, chosen_value)
        rejected = reply_messages(row, rejected_key, rejected_value)
        if not (chosen and rejected):
            raise DroppedRow("the chosen or the rejected response is empty")
        return chosen, rejected, {top_column(row, chosen_key), top_column(row, rejected_key)}

    def _plain_text_pair(self, row: RawRow, chosen: list[Message], rejected: list[Message]) -> tuple[Text, Text]:
        """Parse a pair that has no prompt as two plain texts, whose common beginning is the prompt."""
        if self._has_prompt_column(row):
            raise DroppedRow("the prompt is empty")
        if len(chosen) == len(rejected) == 1:
            chosen_text = chosen[0]["content"]
            rejected_text = rejected[0]["content"]
            if context := _common_beginning(chosen_text, rejected_text):
                return Text(context, chosen_text[len(context) :]), Text(context, rejected_text[len(context) :])
        raise _unknown_format(row, "there is no prompt, and the two texts do not begin with one", _PAIR_ADVICE)

    def _example(
        self, alternatives: tuple[Chat | Text, ...], row: RawRow, dataset: str, used_columns: set[str]
    ) -> Example:
        """Make an `Example` of a parsed row, and note which of the row's columns it leaves unused."""
        visible = self._visible(row)
        if isinstance(alternatives[0], Text) and self.is_vision_model and media_columns(visible, self.config):
            raise UserError(f"{row.location}: plain text cannot hold an image or a video; give the row a prompt")
        example = Example(alternatives, row.values, dataset, row.location)
        hinted = {top_column(visible, column) for column in self._hint_columns}
        self._unused_columns.observe(visible, example, used_columns | hinted)
        return example


def _ends_with_reply(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _last_question(chat: Chat) -> int:
    """Return the position of the last user message that a trained turn follows, or 0."""
    earlier = chat.messages[: chat.turns[-1]]
    return max((position for position, message in enumerate(earlier) if message["role"] == "user"), default=0)


def _first_difference(chosen: list[Message], rejected: list[Message]) -> int:
    """Return the position of the first message in which two chats differ, or 0 if one begins with all of the other."""
    for position, (chosen_message, rejected_message) in enumerate(zip(chosen, rejected, strict=False)):
        if chosen_message != rejected_message:
            return position
    return 0


def _common_beginning(first: str, second: str) -> str:
    """Return what two texts both begin with, cut back to the end of a word if it holds a whole one."""
    shared = commonprefix([first, second])  # noqa: RUF071 (of characters, on purpose)
    last_space = max(shared.rfind(" "), shared.rfind("\n"), 0)
    return shared[:last_space].rstrip() or shared


def _unknown_format(row: RawRow, problem: str, advice: str) -> UserError:
    return UserError(f"{row.location}: {problem}. The row has {list(row.values)}; {advice}.")

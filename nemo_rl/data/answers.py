"""Finding what a row says that the model should write: the reference answer for RL, or the response for SFT."""

from typing import Any

from nemo_rl.config.data import DataConfig
from nemo_rl.data.choice_numbers import ChoiceNumbers, numbers_in, whole_number
from nemo_rl.data.choices import RIGHT_CHOICE_KEYS, Choices
from nemo_rl.data.columns import ANSWER_KEYS, accepted_answers, find, find_answer, top_column, where
from nemo_rl.data.files import RawRow
from nemo_rl.data.messages import awaiting_reply, is_whole_chat, to_messages
from nemo_rl.data.prompt_columns import CHAT_KEYS, REPLY_KEYS, Prompt
from nemo_rl.data.prompt_template import PromptTemplate
from nemo_rl.data.reply_labels import ReplyLabels
from nemo_rl.data.task import Chat, Message
from nemo_rl.errors import UserError

# SFT prefers a worked solution to the bare answer, whereas RL prefers the answer.
_SOLUTION_KEYS = ("solution", "answer", "extra_info.answer", *ANSWER_KEYS)
RESPONSE_KEYS = (*REPLY_KEYS, *_SOLUTION_KEYS)
# In a multiple-choice row, the columns that name the right choice come before `solution`, the last of `ANSWER_KEYS`.
_CHOICE_ANSWER_KEYS = (*ANSWER_KEYS[:-1], *RIGHT_CHOICE_KEYS, "solution")


class AnswerReader:
    """Finds each row's reference answer or response.

    Two things can be told only from a whole data set: what a number means as the answer to a multiple-choice
    question, and whether a `label` marks bad replies. So each data set is read between `start_dataset` and
    `finish_dataset`.
    """

    def __init__(self, config: DataConfig, template: PromptTemplate | None, used_options: set[str]) -> None:
        """Create a reader that adds the name of each `data` option to `used_options` when it takes effect."""
        self._config = config
        self._template = template
        self._used_options = used_options
        self._choice_numbers = ChoiceNumbers(config.choice_answer)
        self._labels = ReplyLabels(config.label_key)

    def start_dataset(self) -> None:
        """Forget what the rows of the previous data set have shown."""
        self._choice_numbers = ChoiceNumbers(self._config.choice_answer, earlier=self._choice_numbers)
        self._labels = ReplyLabels(self._config.label_key)

    def finish_dataset(self) -> None:
        """Raise a `UserError` if the data set's labels may have marked bad replies that were read as good ones."""
        self._labels.check()

    def observe_choices(self, row: RawRow, choices: Choices | None) -> None:
        """Use a multiple-choice row as evidence of whether the answers count from 0, count from 1, or are values."""
        key, answer = self._right_choice(row)
        if choices and choices.texts and answer is not None:
            self._choice_numbers.observe(answer, choices, where(row, key))

    def reference_answer(self, row: RawRow, prompt: Prompt) -> Any | None:
        """Return the answer that a reward compares responses with, or None if the row has none.

        A row with no column of answers uses its own reply to the prompt, unless that is marked as a bad one.
        """
        key, answer = self.stated_answer(row, prompt)
        if answer is None and not self._config.answer_key:
            key, answer = _own_reply(row, prompt)
            if answer is not None and self.is_unwanted(row, prompt, key, answer):
                return None
        if answer is not None:
            self.use_as_target(row, prompt, key)
        return answer

    def stated_answer(self, row: RawRow, prompt: Prompt) -> tuple[str, Any | None]:
        """Return the name of the column that holds the answer, and the answer or None."""
        key, value = find(row, self._config.answer_key, ANSWER_KEYS)
        if prompt.choices:
            choice_key, choice = self._right_choice(row)
            if choice_key not in REPLY_KEYS or whole_number(choice) is not None:
                key = choice_key
                value = choice
        if value is not None:
            return key, self._as_letter(row, key, find_answer(row, key), prompt.choices)
        if self._config.answer_key:
            return key, None
        accepted = accepted_answers(row)
        if not accepted:
            return key, None
        return "answers", accepted[0] if len(accepted) == 1 else accepted

    def response(self, row: RawRow, prompt: Prompt) -> tuple[str, list[Message]]:
        """Return the name of the column with the response to train on, and that response's messages."""
        named_key = self._config.response_key
        key, value = find(row, named_key, RESPONSE_KEYS)
        if value is None and not named_key and prompt.choices:
            key, value = self._right_choice(row)
        if key.lower() == "answers" or (value is None and not named_key):
            if accepted := accepted_answers(row):
                key = "answers"
                value = accepted[0]
            elif isinstance(value, dict):  # SQuAD's question that has no answer
                value = None
        return key, reply_messages(row, key, self._as_letter(row, key, value, prompt.choices))

    def label_column(self, row: RawRow) -> str:
        """Return the name of the column that may mark the row's reply as good or bad, or "" if there is none."""
        return self._labels.column(row)

    def is_unwanted(self, row: RawRow, prompt: Prompt, reply_key: str, reply: str) -> bool:
        """Whether the row's label marks this reply, which is from the column `reply_key`, as a bad one."""
        column = self.label_column(row)
        if not column:
            return False
        if self._config.label_key:
            self._used_options.add("label_key")
        elif column == "label" and not self._label_can_judge(row, prompt, reply_key):
            return False
        prompt.columns.add(top_column(row, column))
        return self._labels.is_unwanted(row, reply)

    def is_good(self, row: RawRow, prompt: Prompt) -> bool:
        """Return whether the row's label marks its reply as a good one. The row must have such a label."""
        is_good = self._labels.verdict(row)
        self._used_options.add("label_key")
        prompt.columns.add(top_column(row, self.label_column(row)))
        return is_good

    def use_as_target(self, row: RawRow, prompt: Prompt, key: str) -> None:
        """Record that a column holds the answer or the response, and refuse a prompt template that reveals it."""
        prompt.columns.add(top_column(row, key))
        if self._template is None:
            return
        if key.lower() not in [column.lower() for column in self._template.columns]:
            return
        # A `target` is often a part of the question, as the number to reach is in Countdown.
        if key not in (self._config.answer_key, self._config.response_key, "target"):
            raise UserError(
                f"{row.location}: data.prompt_template names {{{key}}}, which would show the model what it should "
                f"write. To keep the braces as text, write {{{{{key}}}}}. If you mean it, also name that column in "
                "data.answer_key, or for SFT in data.response_key."
            )

    def _label_can_judge(self, row: RawRow, prompt: Prompt, reply_key: str) -> bool:
        """Whether a column named `label` can be a verdict on the reply in the column `reply_key`."""
        # The label may itself be the answer, or a part of the prompt.
        if "label" in (reply_key.lower(), (self._config.answer_key or "").lower()):
            return False
        if prompt.choices is not None and self._right_choice(row)[0] == "label":
            return False
        if "label" in prompt.columns:
            return False
        # These replies are right by definition.
        if reply_key in ("chosen", "answers"):
            return False
        if reply_key in _SOLUTION_KEYS:
            _, label = find(row, "label", ())
            return isinstance(label, bool)
        return True

    def _right_choice(self, row: RawRow) -> tuple[str, Any]:
        """Return the name of the column that says which of the row's choices is right, and its value."""
        answer_key = self._config.answer_key
        response_key = self._config.response_key
        if response_key and not answer_key:
            key, value = find(row, None, [response_key])
            if whole_number(value) is not None:
                return key, value
        keys = [answer_key] if answer_key else [*_CHOICE_ANSWER_KEYS, *REPLY_KEYS]
        for key in keys:
            _, value = find(row, None, [key])
            is_verdict_on_reply = key in ("label", "correct") and isinstance(value, bool) and not answer_key
            is_withheld = key == "label" and whole_number(value) == -1  # as in the test splits on the Hub
            if value is not None and not (is_verdict_on_reply or is_withheld):
                return key, value
        return "", None

    def _as_letter(self, row: RawRow, key: str, value: Any, choices: Choices | None) -> Any:
        """Return the letter of the right choice if a column's value is its index, and otherwise the value."""
        if not choices:
            return value
        if isinstance(value, list) and all(item in choices.labels for item in value):
            return ", ".join(value) or None  # all of them are right, whereas a list would accept any one
        if not numbers_in(value) or key != self._right_choice(row)[0]:
            return value
        self._used_options.add("choice_answer")
        return self._choice_numbers.resolve(value, choices, where(row, key))


def reply_messages(row: RawRow, key: str, value: Any) -> list[Message]:
    """Convert the value of the column `key` to messages. Text or a number becomes one message of the assistant."""
    if value is None:
        return []
    if isinstance(value, int | float):  # a spreadsheet's or a table's 14.0 is the answer 14
        value = str(value).removesuffix(".0")
    return to_messages(value, "assistant", where(row, key))


def _own_reply(row: RawRow, prompt: Prompt) -> tuple[str, str | None]:
    """Return the name of the column with the row's own reply to this prompt, and that reply's text or None."""
    reply_key, value = find(row, None, REPLY_KEYS)
    reply = reply_messages(row, reply_key, value)
    if reply and not is_whole_chat(reply):
        return reply_key, reply[-1]["content"] or None

    # Otherwise the reply is the assistant's turn after the prompt, in any of the row's conversations.
    chat_key, value = find(row, None, CHAT_KEYS)
    conversation = [] if value is None else to_messages(value, "user", where(row, chat_key))
    for key, chat in (("", prompt.written), (reply_key, reply), (chat_key, conversation)):
        for messages in (prompt.messages, prompt.written):
            position = _position_after(chat, awaiting_reply(messages) or [])
            if position and position in Chat(chat).turns:
                return key, chat[position]["content"] or None
    return "", None


def _position_after(chat: list[Message], prompt: list[Message]) -> int:
    """Return the position of the message that follows this prompt in a chat, or 0 if the prompt is not in it."""
    if chat[: len(prompt)] == prompt:
        return len(prompt)
    if prompt[-1] in chat:
        return chat.index(prompt[-1]) + 1
    return 0

"""Putting a prompt together from a row's columns: earlier turns, a passage, the question, an input and choices."""

import json
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from nemo_rl.config.data import DataConfig
from nemo_rl.data.choices import RIGHT_CHOICE_KEYS, Choices, find_choices
from nemo_rl.data.columns import ANSWER_KEYS, find, has_column, is_blank, lookup, parse_cell, top_column, where
from nemo_rl.data.files import RawRow
from nemo_rl.data.messages import checked_text, to_messages
from nemo_rl.data.passages import contains_text, passage_text
from nemo_rl.data.prompt_template import PromptTemplate
from nemo_rl.data.task import Message
from nemo_rl.errors import UserError

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", *CHAT_KEYS, "question.stem", "question", "problem", "query", "instruction", "input")
REPLY_KEYS = ("response", "completion", "output", "chosen")

_QUESTION_KEYS = ("question.stem", "question", "problem", "query")
_OPENING_KEYS = ("ctx", "startphrase", "goal", "sentence")  # prompts only where choices complete them
_HISTORY_KEYS = ("history", "chat_history", "conversation_history", "context")
_PASSAGE_KEYS = (
    *("context", "contexts", "passage", "passages", "paragraph", "premise"),
    *("table_title", "table", "history"),
)
# These are what a question is about, or else what the prompt asks the model to write.
_WRITING_KEYS = ("article", "story", "document", "body")
# The two fields of an object that holds one exchange of a history.
_ASKING_FIELDS = ("user", "human", *PROMPT_KEYS)
_REPLYING_FIELDS = ("assistant", "bot", "ai", "answer", *REPLY_KEYS)


@dataclass
class Prompt:
    """A row's prompt, with a record of how it was put together."""

    messages: list[Message] = field(default_factory=list)  # with the other columns joined; empty if there is none
    written: list[Message] = field(default_factory=list)  # those of the prompt's own column, as they are there
    choices: Choices | None = None  # with the labels that the messages show
    columns: set[str] = field(default_factory=set)  # the columns that were read, in lower case
    history_length: int = 0  # how many of the messages come from a column of earlier turns
    is_text: bool = False  # whether its column holds text, and not messages


class PromptBuilder:
    """Builds each row's prompt as the `data` section says."""

    def __init__(self, config: DataConfig) -> None:
        self._prompt_key = config.prompt_key
        self.template = PromptTemplate(config.prompt_template) if config.prompt_template else None
        # A column that the user gave another part never joins the prompt.
        named = (config.answer_key, config.response_key, config.chosen_key, config.rejected_key)
        self._reserved_columns = {key.lower() for key in named if key}

    @property
    def is_all_template(self) -> bool:
        """Whether the template makes the prompt from columns alone, so that a row needs no prompt of its own."""
        return self.template is not None and not self.template.wraps_prompt

    def build(self, row: RawRow, usual_keys: tuple[str, ...], *, for_template: bool = True) -> Prompt:
        """Return the row's prompt. With `for_template`, the columns that the template places are left to it."""
        choices = self.choices(row)
        prompt = Prompt(choices=choices)
        placed = set()
        if self.template and (for_template or self.is_all_template):
            placed = {top_column(row, column) for column in self.template.columns}
        prompt.columns |= placed

        if self.is_all_template:
            key = ""
            value = self._fill(row, "")
        else:
            key, value = find(row, self._prompt_key, usual_keys)
            if value is None and choices:
                key, value = find(row, self._prompt_key, _OPENING_KEYS)
        if is_blank(value):
            return prompt
        prompt.columns.add(top_column(row, key))
        prompt.written = to_messages(value, "user", where(row, key))
        prompt.messages = list(prompt.written)

        # A list of messages is a finished conversation, and only text is a part that other columns complete.
        prompt.is_text = prompt.written == [{"role": "user", "content": value}]
        if prompt.is_text:
            self._join_history(prompt, row, is_alpaca=key.lower() == "instruction")
            text = self._with_passages(value, key.lower(), prompt, row)
            prompt.messages[-1] = {"role": "user", "content": checked_text(text, row.location)}
        if choices and not placed.intersection(column.lower() for column in choices.columns):
            self._join_choices(prompt, choices, row)
        if choices:
            prompt.columns.update(top_column(row, column) for column in choices.columns)
        return prompt

    def choices(self, row: RawRow) -> Choices | None:
        """Return the row's choices, unless the user gave one of their columns another part."""
        choices = find_choices(row)
        taken = self._reserved_columns | {(self._prompt_key or "").lower()}
        if choices and any(column.lower() in taken for column in choices.columns):
            return None
        return choices

    def wrap(self, messages: list[Message], row: RawRow, history_length: int) -> list[Message] | None:
        """Return the messages with the template around the first user message, or None if it has no place there."""
        if self.template is None or not self.template.wraps_prompt:
            return None
        # The row's columns belong with its own question, and not with a turn of its history.
        start = history_length if self.template.columns else 0
        for index in range(start, len(messages)):
            if messages[index]["role"] == "user":
                wrapped = messages[index] | {"content": self._fill(row, messages[index]["content"])}
                return [*messages[:index], wrapped, *messages[index + 1 :]]
        return None

    def _fill(self, row: RawRow, prompt: str) -> str:
        """Return the prompt template with the prompt and the row's columns filled in."""
        assert self.template
        return self.template.fill(prompt, lambda column: self._column_text(row, column))

    def _column_text(self, row: RawRow, column: str) -> str:
        """Return a column's value as the template writes it."""
        if not has_column(row, column, ()):
            if _is_words_in_braces(column, row):
                return f"{{{column}}}"
            raise UserError(
                f"{row.location}: data.prompt_template names {{{column}}}, and the row has no such column. It has "
                f"{list(row.values)}. To keep the braces as text, write {{{{{column}}}}}."
            )
        value = lookup(row, column)
        choices = self.choices(row)
        if choices and [name.lower() for name in choices.columns] == [column.lower()]:
            text = choices.render()
        elif is_blank(value):
            text = ""
        elif not isinstance(value, list | dict):
            text = str(value)
        elif column.lower() in (*_PASSAGE_KEYS, *_WRITING_KEYS) and (passage := passage_text(value)):
            text = passage
        else:
            text = json.dumps(value, ensure_ascii=False, default=str)
        return checked_text(text, where(row, column))

    def _unclaimed_value(self, row: RawRow, key: str, prompt: Prompt) -> Any:
        """Return the value of a column that nothing else has taken, and otherwise None."""
        if key not in row.folded_names or key in prompt.columns or key in self._reserved_columns:
            return None
        return find(row, key, ())[1]

    def _join_history(self, prompt: Prompt, row: RawRow, is_alpaca: bool) -> None:
        """Put the earlier turns of a column such as `history` before the prompt, unless it already quotes them."""
        question = prompt.messages[-1]
        for key in _HISTORY_KEYS:
            value = parse_cell(self._unclaimed_value(row, key, prompt))
            if not isinstance(value, list):
                continue
            are_messages = bool(value) and all(isinstance(item, dict) and "role" in item for item in value)
            if key == "context" and not are_messages:
                continue  # it holds passages
            history = _history_messages(value, where(row, key))
            history = _without_own_turn(history, question, row)
            prompt.columns.add(key)
            is_quoted = all(contains_text(question["content"], message["content"]) for message in history)
            if is_alpaca or not is_quoted:
                prompt.messages[:0] = history
                prompt.history_length = len(history)
            return

    def _with_passages(self, question: str, key: str, prompt: Prompt, row: RawRow) -> str:
        """Return the question after what it is about, and before its input."""
        text = self._with_input(question, key, prompt, row)
        keys = list(_PASSAGE_KEYS)
        if key in _QUESTION_KEYS and self._prompt_key is None:
            keys.insert(0, "instruction")
        if not row.folded_names.isdisjoint(_WRITING_KEYS):
            # Beside an instruction that has no reply, one of these may be the reply.
            is_asked_about = key in _QUESTION_KEYS or prompt.choices is not None
            if is_asked_about or self._replies(row):
                keys += _WRITING_KEYS
        passages: list[str] = []
        for name in keys:
            passage = passage_text(self._unclaimed_value(row, name, prompt))
            if not passage:
                continue
            if name in (*_WRITING_KEYS, "paragraph", "table") and passage.strip() in self._replies(row):
                continue  # it is what the prompt asks for
            prompt.columns.add(name)
            if not any(contains_text(other, passage) for other in [text, *passages]):
                passages.append(passage)
        return "\n\n".join([*passages, text])

    def _with_input(self, question: str, key: str, prompt: Prompt, row: RawRow) -> str:
        """Return the question followed by the row's `input`, without saying anything twice. `key` is its column."""
        if key == "instruction":
            # Alpaca's and Dolly's formats define the prompt so, even where the instruction quotes its input.
            for name, as_text in (("input", _input_text), ("context", passage_text)):
                if given := as_text(self._unclaimed_value(row, name, prompt)):
                    prompt.columns.add(name)
                    return f"{question}\n\n{given}"
            return question
        given = _input_text(self._unclaimed_value(row, "input", prompt))
        if not given:
            return question
        if contains_text(question, given):
            text = question
        elif not contains_text(given, question):
            text = f"{question}\n\n{given}"
        elif any(given.rstrip().endswith(reply) for reply in self._replies(row)):
            return question  # the input is the whole example, written out with its reply
        else:
            text = given
        prompt.columns.add("input")
        return text

    def _replies(self, row: RawRow) -> list[str]:
        """Return the row's responses and answers as text."""
        values = [find(row, None, [key])[1] for key in (*self._reserved_columns, *REPLY_KEYS, *ANSWER_KEYS, "answers")]
        return [str(value).strip() for value in values if value is not None]

    def _join_choices(self, prompt: Prompt, choices: Choices, row: RawRow) -> None:
        """Add the choices to the last user message, unless the prompt already shows them."""
        user_positions = [index for index, message in enumerate(prompt.messages) if message["role"] == "user"]
        if not user_positions:
            return
        # A conversation may have listed them in any turn. The turns of a history asked other questions.
        own_messages = prompt.messages[prompt.history_length :]
        text = "\n".join(message["content"] for message in own_messages if message["role"] != "assistant")
        answer = find(row, None, (*self._reserved_columns, *ANSWER_KEYS, *RIGHT_CHOICE_KEYS, *REPLY_KEYS))[1]
        listed = choices.as_listed_in(text)
        # The answer B names no choice in a prompt that numbers them.
        if listed and not (answer in choices.labels and listed.labels[0].isdecimal()):
            prompt.choices = listed
            return
        is_in_words = answer in choices.texts and answer not in choices.labels and not answer.isdecimal()
        if is_in_words and all(contains_text(text, choice) for choice in choices.texts):
            return  # the prompt names them all, and the answer needs no letter
        question = prompt.messages[user_positions[-1]]
        content = f"{question['content']}\n\n{checked_text(choices.render(), row.location)}"
        prompt.messages[user_positions[-1]] = question | {"content": content}


def _input_text(value: Any) -> str:
    """Return a cell of the column `input` as text. A value that is not text is written as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_words_in_braces(name: str, row: RawRow) -> bool:
    """Whether what a template has in braces is a phrase, as in {your answer here}, and no misspelt column."""
    return " " in name and not get_close_matches(name.lower(), row.folded_names, cutoff=0.8)


def _as_pair(turn: Any) -> Any:
    """Return [prompt, response] for an object such as {"user": ..., "assistant": ...}. Anything else stays."""
    if not isinstance(turn, dict):
        return turn
    fields = RawRow(turn, location="")
    pair = [find(fields, None, _ASKING_FIELDS)[1], find(fields, None, _REPLYING_FIELDS)[1]]
    return turn if None in pair else pair


def _history_messages(turns: list[Any], location: str) -> list[Message]:
    """Read earlier turns that are messages, pairs of a prompt and a response, or texts that take turns."""
    turns = [_as_pair(turn) for turn in turns if turn != []]
    if all(isinstance(turn, dict) for turn in turns):
        return to_messages(turns, "user", location)
    if all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        texts = [text for turn in turns for text in turn]
    elif all(isinstance(turn, str) for turn in turns) and len(turns) % 2 == 0:
        texts = turns
    else:
        raise UserError(
            f"{location}: this must be a list of [prompt, response] pairs or of messages. "
            "data.ignore_columns can leave it out."
        )
    messages = []
    for index, text in enumerate(texts):
        role = "user" if index % 2 == 0 else "assistant"
        messages += to_messages(text, role, location)
    return messages


def _without_own_turn(history: list[Message], question: Message, row: RawRow) -> list[Message]:
    """Cut the row's own question, and its reply, from a history that was saved with them."""
    if history[-1:] == [question]:
        return history[:-1]
    _, reply = find(row, None, (*REPLY_KEYS, *ANSWER_KEYS))
    if history[-2:] == [question, {"role": "assistant", "content": reply}]:
        return history[:-2]
    return history

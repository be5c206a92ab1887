"""A teacher's hint: the prompt as the teacher reads it, with more in the user's message than the student sees."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from nemo_rl.batch import Hint
from nemo_rl.data.cache import cached
from nemo_rl.data.columns import has_column, is_blank, lookup, where
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.encoding import TokenSequence
from nemo_rl.data.files import RawRow
from nemo_rl.data.messages import checked_text
from nemo_rl.data.prompt_template import PromptTemplate
from nemo_rl.data.prompts import rendering
from nemo_rl.data.task import Chat, Example, Task, Text
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError


class HintWriter:
    """Puts `teacher.hint` around the last user message before a row's first trained turn.

    Args:
        text: The option's value, with `{prompt}` and the names of columns.
        key: The option's key, for messages.
        template: The policy's tokenizer and chat template.
        last_turn_only: Whether only the last turn of a demonstration is trained.
    """

    def __init__(self, text: str, key: str, template: Template, *, last_turn_only: bool = False) -> None:
        self._text = text
        self._pieces = PromptTemplate(text)
        self.columns = self._pieces.columns
        self._key = key
        self._template = template
        self._last_turn_only = last_turn_only

    def has_columns(self, record: Task | Example) -> bool:
        """Return whether a row has every column that the hint names."""
        row = RawRow(record.row, record.location)
        return all(has_column(row, column, ()) for column in self.columns)

    def __call__(self, record: Task | Example) -> Hint:
        """Return how the beginning of the row's samples differs for the teacher."""
        replacement = self.teacher_prompt(record)
        with rendering(record.location):
            original = self._encode(self._prompt_of(record))
        # What both end with is left alone: a later turn may have the generation prompt written otherwise.
        while original and replacement and original[-1] == replacement[-1]:
            original.pop()
            replacement.pop()
        return Hint(tuple(original), tuple(replacement))

    def teacher_prompt(self, record: Task | Example) -> list[int]:
        """Return the tokens that the teacher reads before the row's first trained turn."""
        row = RawRow(record.row, record.location)
        prompt = self._prompt_of(record)
        messages = prompt.messages
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not users:
            raise UserError(f"{self._key}: {row.location} has no user message to put the hint in.")
        asked = messages[users[-1]]
        content = self._pieces.fill(asked["content"], lambda column: self._column_text(row, column))
        hinted = [*messages[: users[-1]], {**asked, "content": content}, *messages[users[-1] + 1 :]]
        with rendering(row.location):
            return self._encode(replace(prompt, messages=hinted))

    def fingerprint(self, records: DiskList[Any]) -> str:
        """Return a hash of the rows' values in the columns that the hint names."""

        def compute() -> str:
            digest = hashlib.blake2b(digest_size=16)
            for record in records:
                row = RawRow(record.row, record.location)
                digest.update(json.dumps([self._column_text(row, column) for column in self.columns]).encode())
            return digest.hexdigest()

        return cached(records, "hinted columns", self.columns, compute)

    def check(self, records: DiskList[Any], longest: Iterable[int], context: int | None, advice: str) -> int:
        """Write every row's hint, and return the most tokens that one adds.

        A hint with which its row's longest sample would exceed the teacher's context is refused.
        """

        def measure() -> np.ndarray:
            hints = map(self, records)
            return np.array([len(hint.replacement) - len(hint.original) for hint in hints], dtype=np.int64)

        growths = cached(records, "hints", self._settings, measure)
        for index, (growth, length) in enumerate(zip(growths.tolist(), longest, strict=True)):
            if context and length + growth > context:
                raise UserError(
                    f"{self._key}: {records[index].location} can reach {length + growth} tokens with its hint, and "
                    f"the teacher's context has {context}. {advice}"
                )
        return int(growths.max(initial=0))

    def check_later_turns(self, records: DiskList[Example], sequences: DiskList[list[TokenSequence]]) -> None:
        """Refuse a chat whose beginning the template writes anew for a later turn, so that the hint has no place."""

        def first_rewritten() -> int:
            for index, row in enumerate(sequences):
                original = self(records[index]).original if len(row) > 1 else ()
                if any(tuple(sequence.tokens[: len(original)]) != original for sequence in row):
                    return index
            return -1

        index = cached(records, "hinted turns", [*self._settings, sequences.digest], first_rewritten)
        if index >= 0:
            raise UserError(
                f"{self._key}: in {records[index].location}, the chat template writes the hinted message otherwise "
                "once later turns follow it. Set sft.train_on=last, or choose another policy.chat_template."
            )

    @property
    def _settings(self) -> list[Any]:
        """All that decides a row's hint."""
        return [self._template.fingerprint, self._text, self._last_turn_only]

    def _prompt_of(self, record: Task | Example) -> Chat:
        if isinstance(record, Task):
            return Chat(record.messages, tools=record.tools, variables=record.variables)
        chat = record.alternatives[0]
        if isinstance(chat, Text):
            return Chat([])
        turns = [turn for turn in chat.turns if turn > 0]  # a greeting is not trained
        return replace(chat, messages=chat.messages[: turns[-1 if self._last_turn_only else 0]])

    def _column_text(self, row: RawRow, column: str) -> str:
        if not has_column(row, column, ()):
            raise UserError(
                f"{self._key} names {{{column}}}, and {row.location} has no such column. It has {list(row.values)}. "
                f"To keep the braces as text, write {{{{{column}}}}}."
            )
        value = lookup(row, column)
        if is_blank(value):
            raise UserError(f"{self._key}: {where(row, column)} is empty, so the teacher would have no hint.")
        text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
        return checked_text(text, where(row, column))

    def _encode(self, prompt: Chat) -> list[int]:
        template = self._template
        structured = [template.structured(message, prompt.tools) for message in prompt.messages]
        variables = template.variables_read(prompt.variables, prompt.tools)
        text = template.render(structured, prompt.tools, generation_prompt=True, variables=variables)
        return list(template.encode_after("", text))

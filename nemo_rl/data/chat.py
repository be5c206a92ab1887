"""From messages to tokens and back, in the one way that training, sampling and validation all use."""

import json
import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from nemo_rl.data.task import Message, Task
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")


class Renderer:
    def __init__(self, tokenizer: Any, max_prompt_length: int, overlong: str) -> None:
        self._tokenizer = tokenizer
        self._limit = max_prompt_length
        self._overlong = overlong
        self._render = lru_cache(maxsize=64)(self._render_uncached)  # a group's episodes all ask for the same

    def prompt(self, messages: list[Message]) -> tuple[int, ...]:
        """The tokens after which the assistant speaks."""
        return self._render(json.dumps(messages, default=str))

    def text(self, tokens: Sequence[int], *, special_tokens: bool = False) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=not special_tokens)

    def fitting(self, tasks: Sequence[Task], key: str) -> list[Task]:
        """The tasks whose prompts are, or can be cut to be, within the limit."""
        kept, overlong = [], 0
        for task in tasks:
            try:
                length = len(self._encode(task.messages))
            except Exception as error:  # a template is a program, and can raise anything
                raise UserError(f"{task.location}: the chat template refuses these messages: {error}") from error
            if length > self._limit and self._overlong == "error":
                raise UserError(
                    f"{task.location}: the prompt has {length} tokens, and data.max_prompt_length is {self._limit}. "
                    "Raise it, or set data.overlong_prompts to drop, left, right or middle."
                )
            overlong += length > self._limit
            if length <= self._limit or self._overlong != "drop":
                kept.append(task)
        if tasks and not kept:
            raise UserError(f"{key}: every prompt is longer than data.max_prompt_length ({self._limit} tokens)")
        if overlong:
            self.prompt(kept[0].messages)  # a limit too small to cut to is refused now
            fate = "dropped" if self._overlong == "drop" else "truncated"
            log.warning(
                "%s: %s %d of %d prompts, which are over %d tokens.", key, fate, overlong, len(tasks), self._limit
            )
        return kept

    def _render_uncached(self, conversation: str) -> tuple[int, ...]:
        messages = json.loads(conversation)
        tokens = self._encode(messages)
        if len(tokens) <= self._limit:
            return tuple(tokens)
        # The BOS token and the template's closing cue stay, or the model would carry on the user's sentence.
        start = int(tokens[0] == self._tokenizer.bos_token_id)
        end = len(tokens) - self._closing_length(messages, tokens)
        room = self._limit - start - (len(tokens) - end)
        if room < 1:
            raise UserError(f"data.max_prompt_length: {self._limit} tokens leave no room beside the chat template's")
        front = {"left": 0, "middle": room // 2}.get(self._overlong, room)
        return tuple(tokens[: start + front] + tokens[end - (room - front) :])

    def _closing_length(self, messages: list[Message], tokens: list[int]) -> int:
        """Tokens that the template puts after the last message's text."""
        other = self._encode([*messages[:-1], {**messages[-1], "content": "\N{SNOWMAN}"}])
        pairs = zip(reversed(tokens), reversed(other), strict=False)
        return next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), 0)

    def _encode(self, messages: list[Message]) -> list[int]:
        text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        # The template writes the special tokens. The tokenizer's own would be a second BOS.
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

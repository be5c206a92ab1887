"""From a task's messages to the tokens that an engine samples from, and back."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from nemo_rl.config.data import DataConfig
from nemo_rl.data.media import loses_media
from nemo_rl.data.table import Table
from nemo_rl.data.tally import Tally, filtered_out
from nemo_rl.data.task import Message, Task, Tool
from nemo_rl.data.template import MARK, Template
from nemo_rl.errors import UserError


@contextmanager
def rendering(location: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{location}: {error}") from error
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(f"{location}: the chat template refuses these messages: {error}") from error


class Renderer:
    def __init__(self, template: Template, max_prompt_length: int, config: DataConfig) -> None:
        template.require()
        self.template = template
        self._limit = max_prompt_length
        self._config = config
        self._render = lru_cache(maxsize=64)(self._render_uncached)  # a group's episodes all ask for the same

    def prompt(self, messages: list[Message], tools: list[Tool] | None = None) -> tuple[int, ...]:
        """The tokens after which the assistant speaks."""
        return self._render(json.dumps([messages, tools], default=str))

    def text(self, tokens: Sequence[int], *, special_tokens: bool = False) -> str:
        return self.template.decode(tokens, special_tokens=special_tokens)

    def fitting(self, tasks: Table[Task], key: str) -> Table[Task]:
        """The tasks whose prompts are, or can be cut to be, within the limit."""
        kept, tally, policy = [], Tally(), self._config.overlong_prompts
        too_long = f"the prompt is longer than data.max_prompt_length ({self._limit} tokens)"
        lengths = tasks.map_chunks(self._lengths, f"prompts 1 {self.template.fingerprint}", self._config)
        for index, length in enumerate(lengths):
            reason = filtered_out(self._config.dataset_cfg.filter, length)
            if not reason and length > self._limit:
                if policy == "error":
                    raise UserError(
                        f"{tasks[index].location}: the prompt has {length} tokens, and data.max_prompt_length is "
                        f"{self._limit}. Raise it, or set data.overlong_prompts to drop, left, right or middle."
                    )
                if policy == "drop":
                    reason = too_long
                else:
                    with rendering(tasks[index].location):  # a cut that cannot be made is refused now
                        self.prompt(tasks[index].messages, tasks[index].tools)
                    tally.add(f"{too_long}, and is truncated", tasks[index].location, dropped=False)
            if reason:
                tally.add(reason, tasks[index].location, dropped=True)
            else:
                kept.append(index)
        tally.report(key, len(tasks))
        return tasks.select(kept)

    def _lengths(self, tasks: list[Task]) -> list[int]:
        texts = []
        for task in tasks:
            with rendering(task.location):
                texts.append(self.template.render(task.messages, task.tools, cue=True))
        return list(map(len, self.template.encode(texts)))

    def _render_uncached(self, conversation: str) -> tuple[int, ...]:
        messages, tools = json.loads(conversation)
        tokens = self._encode(messages, tools)
        if len(tokens) <= self._limit:
            return tuple(tokens)
        if self._config.overlong_prompts in ("drop", "error"):  # the rows fit, so an environment has written this
            raise UserError(
                f"an episode's prompt has {len(tokens)} tokens, and data.max_prompt_length is {self._limit}. Raise "
                "it, or set data.overlong_prompts to left, right or middle."
            )
        # The BOS token and the template's closing cue stay, or the model would carry on the user's sentence.
        other = self._encode([*messages[:-1], {**messages[-1], "content": MARK}], tools)
        pairs = zip(reversed(tokens), reversed(other), strict=False)
        closing = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), 0)
        start = int(tokens[0] == self.template.tokenizer.bos_token_id)
        room = self._limit - start - closing
        if room < 1:
            raise UserError(f"data.max_prompt_length: {self._limit} tokens leave no room beside the chat template's")
        front = {"left": 0, "middle": room // 2}.get(self._config.overlong_prompts, room)
        kept = tuple(tokens[: start + front] + tokens[len(tokens) - closing - (room - front) :])
        if loses_media(tokens, kept):
            raise UserError(
                f"data.max_prompt_length ({self._limit}) would cut through an image or a video, in a prompt of "
                f"{len(tokens)} tokens. Raise it, or set data.overlong_prompts=drop."
            )
        return kept

    def _encode(self, messages: list[Message], tools: list[Tool] | None) -> list[int]:
        return self.template.encode([self.template.render(messages, tools, cue=True)])[0]

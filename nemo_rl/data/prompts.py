"""From a task's messages to the prompt tokens that an engine samples from."""

import json
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from nemo_rl.config.data import DataConfig
from nemo_rl.data.cache import cached
from nemo_rl.data.chat import probes
from nemo_rl.data.chat.shims import Feature, features_of
from nemo_rl.data.chat.variables import Variables
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.media import loses_media
from nemo_rl.data.row_variables import remarks_on_unread
from nemo_rl.data.tally import Remark, Tally, filtered_out
from nemo_rl.data.task import Message, Task, Tool
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError


@contextmanager
def rendering(location: str) -> Iterator[None]:
    """Turn an error of the chat template in the block into a `UserError` that names this row or key."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{location}: {error}") from error
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(f"{location}: the chat template refuses these messages: {error}") from error


class PromptRenderer:
    """Applies the chat template to prompts, tokenises them, and keeps them within `max_prompt_length`."""

    def __init__(self, template: Template, max_prompt_length: int, config: DataConfig) -> None:
        self.template = template
        self._limit = max_prompt_length
        self._config = config
        self._render = lru_cache(maxsize=64)(self._render_uncached)  # a group's episodes all ask for the same

    def prompt(
        self, messages: list[Message], tools: list[Tool] | None = None, variables: Variables | None = None
    ) -> tuple[int, ...]:
        """Return a chat's tokens with the generation prompt, truncated as `data.overlong_prompts` says."""
        return self._render(json.dumps([messages, tools, variables], default=str))

    def prompt_of(self, task: Task) -> tuple[int, ...]:
        """Return the tokens of a task's own prompt."""
        return self.prompt(task.messages, task.tools, task.variables)

    def within_limit(self, tasks: DiskList[Task], key: str) -> DiskList[Task]:
        """Return the tasks whose prompts are, or can be cut to be, within the limit."""
        lengths = self._whole_lengths(tasks)
        bounds = self._config.dataset_cfg.filter.model_dump()
        settings = [self.template.fingerprint, self._limit, self._config.overlong_prompts, bounds, key]
        return tasks.select(cached(tasks, "limits", settings, lambda: self._apply_limits(tasks, lengths, key)))

    def lengths(self, tasks: DiskList[Task]) -> list[int]:
        """Return the number of tokens in each prompt, after any cut."""
        return np.minimum(self._whole_lengths(tasks), self._limit).tolist()

    def _whole_lengths(self, tasks: DiskList[Task]) -> np.ndarray:
        """Return the number of tokens in each prompt, before any cut."""

        def measure_all() -> tuple[np.ndarray, set[Feature]]:
            lengths = array("q")
            features: set[Feature] = set()
            for length, own_features in tasks.map_chunks(self._measure, self._config.num_workers):
                lengths.append(length)
                features |= own_features
            return np.asarray(lengths), features

        lengths, features = cached(tasks, "lengths", [self.template.fingerprint], measure_all)
        self.template.used_features |= features
        return lengths

    def _apply_limits(self, tasks: DiskList[Task], lengths: np.ndarray, key: str) -> np.ndarray:
        """Return the indices of the tasks that are kept, and report those that are dropped or cut."""
        kept = array("q")
        tally = Tally()
        for index, (task, length) in enumerate(zip(tasks, map(int, lengths), strict=True)):
            for unread in remarks_on_unread(task.variables, self.template.variables_read(task.variables, task.tools)):
                tally.add(unread, task.location)
            remark = None
            if reason := filtered_out(self._config.dataset_cfg.filter, length):
                remark = Remark(f"Dropped {{rows}} that are {reason}", drops=True)
            elif length > self._limit:
                remark = self._handle_overlong(task, length)
            if remark:
                tally.add(remark, task.location)
            if not (remark and remark.drops):
                kept.append(index)
        tally.report(key, len(tasks))
        return np.asarray(kept)

    def _handle_overlong(self, task: Task, length: int) -> Remark:
        """Return what is done with a prompt that is over the limit, or refuse it."""
        action = self._config.overlong_prompts
        limit = f"{self._limit} tokens (data.max_prompt_length)"
        if action == "error":
            raise UserError(
                f"{task.location}: the prompt has {length} tokens, and data.max_prompt_length is "
                f"{self._limit}. Raise it, or set data.overlong_prompts to drop, left, right or middle."
            )
        if action == "drop":
            return Remark(f"Dropped {{rows}} whose prompt is longer than {limit}", drops=True)
        with rendering(task.location):  # a cut that cannot be made is refused now
            self.prompt_of(task)
        return Remark(f"Truncated the prompt of {{rows}} to {limit}", drops=False)

    def _measure(self, tasks: list[Task]) -> list[tuple[int, frozenset[Feature]]]:
        """Return each prompt's length in tokens, and the features that it uses, such as tools."""
        texts = []
        features = []
        for task in tasks:
            with rendering(task.location):
                messages = self._structured(task.messages, task.tools)
                texts.append(("", self._text(messages, task.tools, task.variables)))
            features.append(features_of(messages, task.tools))
        lengths = [len(tokens) for tokens in self.template.encode_in_place(texts)]
        return list(zip(lengths, features, strict=True))

    def _render_uncached(self, conversation: str) -> tuple[int, ...]:
        """Return the tokens of a prompt. It comes as the JSON of `prompt`'s arguments, which the cache can hash."""
        messages, tools, variables = json.loads(conversation)
        tokens = self._encode(messages, tools, variables)
        if len(tokens) <= self._limit:
            return tuple(tokens)
        if self._config.overlong_prompts in ("drop", "error"):  # the rows fit, so an environment has written this
            raise UserError(
                f"an episode's prompt has {len(tokens)} tokens, and data.max_prompt_length is {self._limit}. Raise "
                "it, or set data.overlong_prompts to left, right or middle."
            )
        probe = self._encode([*messages[:-1], {**messages[-1], "content": probes.CONTENT}], tools, variables)
        return self._truncate(tokens, probe)

    def _truncate(self, tokens: "array[int]", probe: "array[int]") -> tuple[int, ...]:
        """Cut a prompt to the limit, on the side that `data.overlong_prompts` names.

        The BOS token and the template's closing tokens stay, or the model would carry on the user's sentence. Those are
        what the prompt shares with the end of `probe`, in which its last message has other content.
        """
        pairs = zip(reversed(tokens), reversed(probe), strict=False)
        num_closing = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), 0)
        num_bos = 1 if tokens[0] == self.template.tokenizer.bos_token_id else 0
        room = self._limit - num_bos - num_closing
        if room < 1:
            raise UserError(f"data.max_prompt_length: {self._limit} tokens leave no room beside the chat template's")
        # How many tokens are kept from the start, and how many from the end.
        if self._config.overlong_prompts == "left":
            head = 0
        elif self._config.overlong_prompts == "middle":
            head = room // 2
        else:
            head = room
        tail = room - head
        kept = tuple(tokens[: num_bos + head] + tokens[len(tokens) - num_closing - tail :])
        if loses_media(tokens, kept):
            raise UserError(
                f"data.max_prompt_length ({self._limit}) would cut through an image or a video, in a prompt of "
                f"{len(tokens)} tokens. Raise it, or set data.overlong_prompts=drop."
            )
        return kept

    def _encode(self, messages: list[Message], tools: list[Tool] | None, variables: Variables | None) -> "array[int]":
        """Return all the tokens of a chat and its generation prompt."""
        messages = self._structured(messages, tools)
        self.template.used_features |= features_of(messages, tools)
        return self.template.encode_in_place([("", self._text(messages, tools, variables))])[0]

    def _text(self, structured: list[Message], tools: list[Tool] | None, variables: Variables | None) -> str:
        variables = self.template.variables_read(variables, tools)
        return self.template.render(structured, tools, generation_prompt=True, variables=variables)

    def _structured(self, messages: list[Message], tools: list[Tool] | None) -> list[Message]:
        return [self.template.structured(message, tools) for message in messages]

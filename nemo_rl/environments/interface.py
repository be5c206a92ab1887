"""An environment is one object per episode, and sees messages, never tokens. A reward scores what came of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.data.chat.reasoning import reasoning_and_content
from nemo_rl.data.task import Message, Task
from nemo_rl.metrics import Metrics, combine

ENVIRONMENT = "<environment>"  # among the parts of a score, what the environment or the agent gave


@dataclass(frozen=True)
class Transition:
    """What came of a turn. Its reward falls on that turn's last token."""

    reward: float
    done: bool
    observations: list[Message] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # averaged over a step and logged


class Environment:
    """One episode. As it is, it asks for one response and leaves the scoring to the rewards."""

    tools: Sequence[Callable[..., Any]] = ()  # calls to them are run for the policy, and never reach `step`

    async def reset(self, task: Task) -> list[Message]:
        """Begin, and return the messages that the policy sees first."""
        self.task = task
        return task.messages

    async def step(self, message: Message) -> Transition:
        """React to the policy's turn.

        `message["content"]` is what it says after any reasoning, which is in `reasoning_content`. `message["response"]`
        is the whole text as it was sampled.
        """
        return Transition(reward=0.0, done=True)

    async def close(self) -> None:
        """However the episode has ended."""

    def prepare(self, task: Task) -> Task:
        """Before the run: raise UserError if the row cannot be played, and add to its prompt."""
        return task


def as_reply(response: str) -> Message:
    """Return the message for a reply of which only the text is known."""
    reasoning, content = reasoning_and_content(response)
    message = {"role": "assistant", "content": content, "response": response}
    return message | {"reasoning_content": reasoning} if reasoning else message


def text_of(message: Message) -> str:
    """Return all of a message's text: for a sampled reply, with its reasoning, calls and marks."""
    return str(message.get("response", message["content"]))


class Exchange(NamedTuple):
    """What a reward scores."""

    task: Task
    reply: Message  # the policy's last turn
    ids: Sequence[int] | np.ndarray | None = None  # of the sampled tokens
    spell: Callable[[int], str] = str  # a token's text
    earlier: Sequence[Message] = ()  # between the prompt and that turn

    @property
    def transcript(self) -> list[Message]:
        return [*self.earlier, self.reply]

    @property
    def text(self) -> str:
        """All that followed the prompt."""
        return "\n".join(map(text_of, self.transcript))


@dataclass(frozen=True)
class Score:
    value: float  # with the tokens' rewards
    metrics: Metrics
    token_rewards: np.ndarray | None = None
    # What each reward gave, by its name and before its weight. None where it ran out of time.
    parts: dict[str, float | None] = field(default_factory=dict, compare=False)

    def __add__(self, other: "Score") -> "Score":
        earned = [score.token_rewards for score in (self, other) if score.token_rewards is not None]
        metrics = combine([self.metrics, other.metrics]) if self.metrics else other.metrics
        return Score(
            self.value + other.value, metrics, np.sum(earned, axis=0) if earned else None, self.parts | other.parts
        )

    def times(self, weight: float) -> "Score":
        earned = None if self.token_rewards is None else self.token_rewards * weight
        return Score(self.value * weight, self.metrics, earned, self.parts)

"""What an environment is, and what a reward scores.

An environment is one object for each episode. It sees messages, never tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.data.chat.reasoning import reasoning_and_content
from nemo_rl.data.task import Message, Task
from nemo_rl.metrics import Metrics, combine

ENVIRONMENT = "<environment>"  # the name, among the parts of a score, of what the environment or the agent gave


@dataclass(frozen=True)
class Transition:
    """An environment's answer to one turn of the policy.

    Args:
        reward: What the turn has earned. It falls on the turn's last token.
        done: Whether the episode is over.
        observations: The messages that the policy sees before its next turn.
        metrics: Numbers that are averaged over a step and logged as `env/NAME`.
    """

    reward: float
    done: bool
    observations: list[Message] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)


class Environment:
    """One episode of a task. Subclass it, and name the class in `env.name`.

    The base class asks for one response and leaves the scoring to the rewards.

    Example:
        class TryAgain(Environment):
            async def step(self, message):
                if message["content"].strip() == str(self.task.answer):
                    return Transition(reward=1.0, done=True)
                return Transition(0.0, done=False, observations=[{"role": "user", "content": "Try again."}])
    """

    # Functions that the policy may call. The run answers those calls itself, and they never reach `step`.
    tools: Sequence[Callable[..., Any]] = ()

    async def reset(self, task: Task) -> list[Message]:
        """Begin the episode, and return the messages that the policy sees first."""
        self.task = task
        return task.messages

    async def step(self, message: Message) -> Transition:
        """React to the policy's turn.

        `message["content"]` is what it says after any reasoning, which is in `reasoning_content`. `message["response"]`
        is the whole text as it was sampled.
        """
        return Transition(reward=0.0, done=True)

    async def close(self) -> None:
        """Free the episode's resources. This is called however the episode has ended."""

    def prepare(self, task: Task) -> Task:
        """Return a task with its final prompt, or raise UserError if it cannot be played.

        This is called for every row before the run starts.
        """
        return task


def as_reply(response: str) -> Message:
    """Return the message for a reply of which only the text is known."""
    reasoning, content = reasoning_and_content(response)
    message = {"role": "assistant", "content": content, "response": response}
    if reasoning:
        message["reasoning_content"] = reasoning
    return message


def text_of(message: Message) -> str:
    """Return all of a message's text: for a sampled reply, with its reasoning, calls and marks."""
    return str(message.get("response", message["content"]))


class Exchange(NamedTuple):
    """A task and what the policy made of it. This is what a reward scores."""

    task: Task
    reply: Message  # the policy's last turn
    ids: Sequence[int] | np.ndarray | None = None  # of the sampled tokens
    spell: Callable[[int], str] = str  # gives a token's text
    earlier: Sequence[Message] = ()  # the messages between the prompt and the last turn

    @property
    def transcript(self) -> list[Message]:
        """All messages after the prompt."""
        return [*self.earlier, self.reply]

    @property
    def text(self) -> str:
        """The text of all messages after the prompt."""
        return "\n".join(map(text_of, self.transcript))


@dataclass(frozen=True)
class Score:
    """What one or several rewards gave to a response. Scores can be added and weighted."""

    value: float  # this includes the tokens' rewards
    metrics: Metrics
    token_rewards: np.ndarray | None = None
    # What each reward gave, by its name and before its weight. None where it ran out of time.
    parts: dict[str, float | None] = field(default_factory=dict, compare=False)
    applies: bool = True  # false if a function in TRL's form returned None

    def __add__(self, other: "Score") -> "Score":
        per_token = [score.token_rewards for score in (self, other) if score.token_rewards is not None]
        return Score(
            value=self.value + other.value,
            metrics=combine([self.metrics, other.metrics]) if self.metrics else other.metrics,
            token_rewards=np.sum(per_token, axis=0) if per_token else None,
            parts=self.parts | other.parts,
        )

    def times(self, weight: float) -> "Score":
        """Return the weighted score. Its metrics and parts stay unweighted."""
        token_rewards = None if self.token_rewards is None else self.token_rewards * weight
        return Score(self.value * weight, self.metrics, token_rewards, self.parts)

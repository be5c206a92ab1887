"""An environment is one object per episode. It sees messages, never tokens."""

from dataclasses import dataclass, field
from typing import Protocol

from nemo_rl.data.task import Message, Task


@dataclass(frozen=True)
class Transition:
    reward: float
    done: bool
    observations: list[Message] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # averaged over a step and logged


class Environment(Protocol):
    async def reset(self, task: Task) -> list[Message]:
        """Begin an episode and return the messages that the policy sees first."""

    async def step(self, message: Message) -> Transition:
        """React to the policy's turn."""

"""The simplest environment: one response, which is left to the rewards to score."""

from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Transition


class SingleTurn:
    async def reset(self, task: Task) -> list[Message]:
        return task.messages

    async def step(self, message: Message) -> Transition:
        return Transition(reward=0.0, done=True)

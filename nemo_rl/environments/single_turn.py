"""The simplest environment: one response, one reward."""

from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Transition
from nemo_rl.environments.reward_pool import RewardPool


class SingleTurn:
    def __init__(self, pool: RewardPool | None) -> None:
        """Without a pool the reward is 0, for a reward model to replace once all episodes have ended."""
        self._pool = pool

    async def reset(self, task: Task) -> list[Message]:
        self._task = task
        return task.messages

    async def step(self, message: Message) -> Transition:
        if self._pool is None:
            return Transition(reward=0.0, done=True)
        score = await self._pool.score(self._task, message["content"])
        return Transition(reward=score.value, done=True, metrics=score.metrics)

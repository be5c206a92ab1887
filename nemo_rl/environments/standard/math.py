"""Math problems, as in GSM8K, MATH and AIME."""

from nemo_rl.data.task import Message, Task
from nemo_rl.environments.answer_trials import require_readable_answer
from nemo_rl.environments.clock import paused
from nemo_rl.environments.interface import Environment, Transition
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.environments.services import Services
from nemo_rl.environments.standard.reading import require_answer


def _verifier(services: Services) -> RewardPool:
    return services.pool("math")


class Math(Environment):
    """One response, which the `math` reward compares with the row's answer."""

    def __init__(self, services: Services) -> None:
        self._verifier = services.shared(_verifier)

    def prepare(self, task: Task) -> Task:
        require_answer(task, "math")
        require_readable_answer(task)
        return task

    async def step(self, message: Message) -> Transition:
        with paused():
            score = await self._verifier.score(self.task, message)
        return Transition(score.value, done=True, metrics={"verifier_timeouts": score.metrics["reward_timeouts"]})

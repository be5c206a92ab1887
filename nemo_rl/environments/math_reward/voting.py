"""Group the responses to a prompt by their final answer, for majority voting.

Two answers are the same if the `math` reward pays one for the other. It runs in a pool, so none can hang a vote.
"""

from collections.abc import Sequence

from nemo_rl.data.task import Task
from nemo_rl.environments.interface import Score, as_reply
from nemo_rl.environments.math_reward import prose
from nemo_rl.environments.math_reward.extraction import final_statements
from nemo_rl.environments.math_reward.kinds import particular_kind, readings_of
from nemo_rl.environments.reward_pool import RewardPool


def stated_answer(content: str) -> str:
    """Return a response's final answer, written as a right answer would be. It is empty if there is none."""
    statements = final_statements(content)
    if not statements:
        return ""
    statement = statements[-1]
    answer = statement.text
    if statement.place != "box" and not particular_kind(answer):
        answer = prose.value_phrase(statement)
    return answer if readings_of(answer) else ""  # the reward raises on an answer without a reading


async def votes(math_pool: RewardPool, contents: Sequence[str]) -> list[int | None]:
    """Return, for each response, the index of the first one with the same answer, or None if it has no answer."""
    answers = [stated_answer(content) for content in contents]
    first_with: dict[str, int | None] = {"": None}
    candidates: list[int] = []
    for index, answer in enumerate(answers):
        if answer in first_with:
            continue
        first_with[answer] = index
        if await _is_too_slow(math_pool, answer):
            continue
        for candidate in candidates:
            if await _same(math_pool, answers[candidate], answer):
                first_with[answer] = candidate
                break
        else:
            candidates.append(index)
    return [first_with[answer] for answer in answers]


async def _is_too_slow(math_pool: RewardPool, answer: str) -> bool:
    """Evaluate an answer once, so that one like `9^{9^{9^9}}` runs out of time once and not against every other."""
    score = await _score(math_pool, right=r"\pi", stated=answer)
    return bool(score.metrics["reward_timeouts"])


async def _same(math_pool: RewardPool, first: str, second: str) -> bool:
    for right, stated in ((first, second), (second, first)):
        if (await _score(math_pool, right, stated)).value == 1:
            return True
    return False


async def _score(math_pool: RewardPool, right: str, stated: str) -> Score:
    task = Task([], answer=right, location="a majority vote")
    return await math_pool.score(task, as_reply(f"Answer: {stated}"))

"""Trying the rewards on the rows' own answers. A random model never earns one, so its samples say little of them."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from nemo_rl.data.task import Task
from nemo_rl.environments.rewards import Rewards
from nemo_rl.errors import UserError
from nemo_rl.runtime.plan.sampling import open_rewards
from nemo_rl.runtime.rehearsal.changes import with_options
from nemo_rl.runtime.rehearsal.checklist import Checklist
from nemo_rl.runtime.rehearsal.job import Job, Rows

_ROWS_TRIED = 3  # for each reward, which may be a paid service
_WRONG = "I do not know."
_USUAL_FORMS = (
    "The answer is \\boxed{{answer}}.",
    "{answer}",
    "#### {answer}",
    "<think>\nIt follows.\n</think>\n<answer>{answer}</answer>",
    "Answer: {answer}",
)
_FORMS_FROM_THE_PROMPT = 4
_TAG = re.compile(r"<(\w{1,30})>")
_LABEL = re.compile(r"\b[A-Z][\w ]{0,20}:")
_LONGEST_PLAIN_ANSWER = 40  # characters. A longer one may be tests or a rubric, and not what a response should say


def try_rewards(job: Job, rows: Rows, checklist: Checklist) -> str | None:
    """Check that the rewards load and take the rows, and that one of them prefers a right answer to a wrong one."""
    config = job.config
    key = f"{config.algorithm}.env"
    is_scored = config.algorithm != "eval" or "accuracy" in config.eval.metrics
    if not (is_scored and config.env.has_a_reward):
        return None
    with open_rewards(with_options(config, {f"{key}.num_workers": 1})) as rewards:
        rewards.check(*rows.tasks)
        unpaid = []
        for name in filter(rewards.reads_the_answer, config.env.parts):
            answered = (task for task in rows.tasks[0] if task.answer is not None and rewards.applies(name, task))
            tasks = list(islice(answered, _ROWS_TRIED))
            if finding := _first_paid_answer(rewards, name, tasks):
                return finding
            if tasks and all(map(_has_a_plain_answer, tasks)):
                unpaid.append((name, tasks[0]))
    if unpaid:
        name, task = unpaid[0]
        reward_key = f"{key}.rewards.{name}" if name else f"{key}.reward"
        raise UserError(
            f"{reward_key}: {config.env.parts[name].reward} gives a row's own answer no more than it gives "
            f"{_WRONG!r}, so nothing would be learned from it. For {task.location} it was given "
            f"{', '.join(f'{response!r:.60}' for response in _right_responses(task))}."
        )
    checklist.add_gap("Whether a right response is rewarded: none could be written from the rows' answers.")
    return "it loads and takes the rows." if config.env.parts else None


def _first_paid_answer(rewards: Rewards, name: str, tasks: Sequence[Task]) -> str | None:
    """Describe the first right response that the reward of this name prefers to a wrong one, if there is one."""
    for task in tasks:
        wrong = rewards.try_out(name, task, _WRONG).value
        for response in _right_responses(task):
            right = rewards.try_out(name, task, response).value
            if right > wrong:
                return f"{response!r:.60} earns {right:g} and {_WRONG!r} earns {wrong:g}, on {task.location}."
    return None


def _has_a_plain_answer(task: Task) -> bool:
    return isinstance(task.answer, str | int | float) and len(str(task.answer)) <= _LONGEST_PLAIN_ANSWER


def _right_responses(task: Task) -> Iterator[str]:
    """Yield the task's answer in the usual forms, and then under the tags and labels that its prompt mentions."""
    answer = task.answer
    if isinstance(answer, list) and answer:  # any of them is right
        answer = answer[0]
    prompt = "\n".join(str(message["content"]) for message in task.messages)
    asked_for = []
    if tags := dict.fromkeys(_TAG.findall(prompt)):
        asked_for.append("\n".join(f"<{tag}>{{answer}}</{tag}>" for tag in tags))
    asked_for += [f"{label} {{answer}}" for label in _LABEL.findall(prompt)]
    for form in dict.fromkeys([*_USUAL_FORMS, *asked_for[:_FORMS_FROM_THE_PROMPT]]):
        yield form.replace("{answer}", str(answer))

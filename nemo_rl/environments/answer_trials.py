"""Giving a reward the rows' answers before a run, so that one which it cannot take does not stop the run later."""

import re
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nemo_rl.data.task import Task
from nemo_rl.errors import UserError

_MOST_FORMS = 50
_QUICK_CALL_SECONDS = 0.02  # a slower reward may be a service, where each call costs
_SECONDS = 5.0  # for all answers of a known form together


def try_each_answer(tasks: Sequence[Task], try_out: Callable[[Task], object]) -> None:
    """Try every form of answer in any row, and then every other answer if the reward is quick enough.

    The first task has been tried already.
    """
    forms = {_form(tasks[0].answer)}
    answers = {hash(repr(tasks[0].answer))}
    calls, seconds = 0, 0.0
    for task in tasks:
        form, answer = _form(task.answer), hash(repr(task.answer))
        is_quick = seconds < _SECONDS and seconds <= _QUICK_CALL_SECONDS * calls
        is_new_form = form not in forms and (len(forms) < _MOST_FORMS or not isinstance(task.answer, str))
        if is_new_form or (is_quick and answer not in answers):
            start = time.perf_counter()
            try_out(task)
            calls, seconds = calls + 1, seconds + time.perf_counter() - start
            forms.add(form)
            answers.add(answer)


def require_readable_answer(task: Task) -> None:
    """Raise UserError unless the `math` reward can read the task's answer."""
    from nemo_rl.environments.math_reward.kinds import accepted_answers  # only runs that use it import its parser

    try:
        accepted_answers(task.answer)
    except ValueError as error:
        raise UserError(f"{task.location}: the reward `math` cannot use this row: {error}") from error


def _form(answer: Any) -> Hashable:
    """Return what answers that a function treats alike have in common: `12` and `7` do, and `3/4` and `n/a` do not."""
    if isinstance(answer, str):
        kinds = (r"\d", r"[^\W\d]", r"\s", r"[.,]", r"-", r"[^\w\s.,-]")
        return tuple(bool(re.search(kind, answer)) for kind in kinds)
    if isinstance(answer, list | tuple):
        return frozenset(type(item) for item in answer)
    return type(answer).__name__

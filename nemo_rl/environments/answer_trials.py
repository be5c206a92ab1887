"""Giving a reward the rows' answers before a run, so that one which it cannot take does not stop the run later."""

import re
import time
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.data.cache import cached
from nemo_rl.data.task import Task
from nemo_rl.errors import UserError

_MOST_FORMS = 50
_QUICK_CALL_SECONDS = 0.02  # a slower reward may be a service, where each call costs
_SECONDS = 5.0  # for all answers of a known form together


class DistinctAnswers(NamedTuple):
    """The rows whose answer no earlier row has. The first row is not among them."""

    rows: np.ndarray
    has_new_form: np.ndarray  # for each of those rows


def distinct_answers(tasks: Sequence[Task]) -> DistinctAnswers:
    """Find the rows that are worth a trial."""

    def search() -> DistinctAnswers:
        forms = {_form(tasks[0].answer)}
        answers = {hash(repr(tasks[0].answer))}
        rows = array("q")
        has_new_form = array("b")
        for index, task in enumerate(tasks):
            answer = hash(repr(task.answer))
            if answer in answers:
                continue
            answers.add(answer)
            form = _form(task.answer)
            is_new_form = form not in forms and (len(forms) < _MOST_FORMS or not isinstance(task.answer, str))
            forms.add(form)
            rows.append(index)
            has_new_form.append(is_new_form)
        return DistinctAnswers(np.asarray(rows), np.asarray(has_new_form))

    return cached(tasks, "answers", [], search)


def try_each_answer(tasks: Sequence[Task], answers: DistinctAnswers, try_out: Callable[[Task], object]) -> None:
    """Try every form of answer in any row, and then every other answer if the reward is quick enough."""
    calls = 0
    seconds = 0.0
    for index, has_new_form in zip(answers.rows, answers.has_new_form, strict=True):
        is_quick = seconds < _SECONDS and seconds <= _QUICK_CALL_SECONDS * calls
        if has_new_form or is_quick:
            start = time.perf_counter()
            try_out(tasks[index])
            calls += 1
            seconds += time.perf_counter() - start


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

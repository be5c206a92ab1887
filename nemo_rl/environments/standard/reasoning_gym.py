"""reasoning-gym's tasks, with their entry scorers."""

import inspect
import json
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from nemo_rl.data.reasoning_gym import PREFIX, require
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.clock import paused
from nemo_rl.environments.interface import Environment, Transition, as_reply
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.environments.services import Services
from nemo_rl.environments.standard.reading import between, instructed
from nemo_rl.errors import ServiceError, UserError

_SCORER = Path(__file__).parents[1] / "scripts" / "reasoning_gym_score.py"


def _pool(services: Services) -> RewardPool:
    return services.pool(f"{_SCORER}:score")


class ReasoningGym(Environment):
    """One response, which the scorer of the row's reasoning-gym task grades."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._known = require().factory.DATASETS
        self._tried: set[str] = set()

    def prepare(self, task: Task) -> Task:
        entry = _entry(task)
        name = entry["metadata"].get("source_dataset")
        if name not in self._known:
            raise UserError(f"{task.location} is no row of reasoning-gym: data.dataset_name can be {PREFIX}TASK")
        if name not in self._tried:
            self._tried.add(name)
            # Start what the scorer needs here. The trial runs on the background loop, which must not wait for itself.
            if _runs_answers(name):
                _ = self._services.sandbox
            else:
                self._services.shared(_pool)
            reward = self._services.background.try_out(self._score(task, str(entry["answer"])))
            if entry["answer"] is not None and not reward:
                raise UserError(f"{task.location}: reasoning-gym's `{name}` scores this row's entry answer 0")
        return instructed(task, "Give the final answer between <answer> and </answer>.")

    async def step(self, message: Message) -> Transition:
        text = message["content"]
        return Transition(await self._score(self.task, between(text, "answer") or text.strip()), done=True)

    async def _score(self, task: Task, answer: str) -> float:
        """Score an answer in a reward process, or in the sandbox if the scorer may run it as code."""
        given = {"entry": _entry(task), "options": task.row.get("task_options") or {}}
        if not _runs_answers(given["entry"]["metadata"]["source_dataset"]):
            with paused():
                pool = self._services.shared(_pool)
                score = await pool.score(Task([], row=given, location=task.location), as_reply(answer))
            return score.value
        program = f"{_SCORER.read_text()}\nprint('ready')\nprint(score(**json.loads(input())))"
        status, stdout, stderr = await self._services.sandbox.run(program, json.dumps(given | {"response": answer}))
        if not stdout.startswith("ready"):
            where = f"{self._services.key}.sandbox"
            raise ServiceError(f"{where}: importing reasoning-gym there ended with {status}: {stderr[-200:]!r}")
        last = stdout.split()[-1]
        return float(last) if status == "ok" and re.fullmatch(r"0\.\d+|1\.0|\d(\.\d+)?e-\d+", last) else 0.0


def _entry(task: Task) -> dict[str, Any]:
    """Return a row in the form that reasoning-gym's scorers take."""
    metadata = task.row.get("metadata")
    if isinstance(metadata, str) and metadata.startswith("{"):
        metadata = json.loads(metadata)
    entry = {"question": task.row.get("question"), "answer": task.row.get("answer")}
    return entry | {"metadata": metadata if isinstance(metadata, dict) else {}}


@cache
def _runs_answers(name: str) -> bool:
    """Whether its scorer may run an answer as Python, which several do."""
    module = sys.modules[require().factory.DATASETS[name][0].score_answer.__module__]
    return bool(re.search(r"\b(eval|exec|sympify|parse_expr)\(", inspect.getsource(module)))

"""NeMo Gym as a run's harness. Each row names the agent server that plays it."""

import logging
import os
import re
import shutil
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from nemo_rl.config.data import GYM_REQUEST
from nemo_rl.config.services import NemoGymConfig
from nemo_rl.data.columns import parse_cell
from nemo_rl.data.task import Task
from nemo_rl.environments.harness.interface import Assignment, Endpoint, Harness, Outcome
from nemo_rl.environments.harness.process import Json, Program, WorkerProcess, given_python
from nemo_rl.environments.services import Services
from nemo_rl.errors import UserError
from nemo_rl.tracking.text import abridged

log = logging.getLogger("nemo_rl")

_WORKER = Path(__file__).with_name("worker") / "main.py"
_LINES_KEPT = 30  # of what Gym prints, to explain a start that fails
_MAX_WARNINGS = 20
_PROBLEM = re.compile(r"\b(\w*error|failed)\b", re.IGNORECASE)


class GymAgent(Harness):
    """Has Gym's servers play and score each episode. It starts only those that the rows' agents need."""

    def __init__(self, services: Services) -> None:
        self._options = options = services.options.nemo_gym
        self.key = f"{services.key}.nemo_gym"
        self._background = services.background
        self._output: deque[str] = deque(maxlen=_LINES_KEPT)
        self._is_playing = False
        program = Program("NeMo Gym", _find_python(options, self.key), _WORKER, show=self._take_output)
        self._worker = WorkerProcess(program, {"id": "config", "config": options.config}, self.key)
        self._background.at_the_end(self._worker.close)
        with self._explained():
            description = self._background.try_out(self._worker.start())
        self._problems: dict[str, str | None] = description["problems"]  # why each agent cannot run, if it cannot
        self._cohort_sizes: dict[str, int] = description["cohort_sizes"]
        self.fingerprint = description["files_hash"]
        if options.agent and options.agent not in self._problems:
            raise UserError(f"{self.key}.agent: {self._no_such_agent(options.agent)}")
        self._needed: set[str] = set()
        self._setup: Json | None = None  # what the worker starts the servers from, also after it has died
        self._warnings: set[str] = set()

    def check(self, task: Task) -> None:
        name = self._agent_of(task)
        if problem := self._problems[name]:
            raise UserError(f"{self.key}.config: {task.location} is for the agent {name}, {problem}")
        if self._setup and name not in self._needed:
            raise UserError(f"{task.location}: no row of the run's data is for the agent {name}, so it is not running")
        self._needed.add(name)

    def cohort_size(self, task: Task) -> int:
        return self._cohort_sizes[self._agent_of(task)]

    def begin(self, untrained: Endpoint, template_options: Collection[str]) -> None:
        self._setup = {
            "agents": sorted(self._needed),
            "untrained": asdict(untrained),
            "template_options": sorted(template_options),
        }
        log.warning("Starting NeMo Gym's servers for %s.", ", ".join(sorted(self._needed)))
        with self._explained():
            self._background.try_out(self._worker.ask("start", setup=self._setup))
        self._is_playing = True

    async def play(self, assignment: Assignment) -> Outcome:
        task = assignment.task
        sampling = assignment.sampling
        name = self._agent_of(task)
        request = parse_cell(task.row[GYM_REQUEST])
        limit = min(request.get("max_output_tokens") or sampling.max_new_tokens, sampling.max_new_tokens)
        request = request | {"temperature": sampling.temperature, "top_p": sampling.top_p, "max_output_tokens": limit}
        row = task.row | {GYM_REQUEST: request, "_ng_task_index": assignment.cohort}
        job = self._worker.ask("play", setup=self._setup, agent=name, row=row, endpoint=asdict(assignment.endpoint))
        result = await self._background.call(job)
        for option in result["ignored"]:
            self._warn_once(f"a request's `{option}` has no effect, since the chat template has no such option.")
        metrics = {f"{name}/{metric}": value for metric, value in result["metrics"].items()}
        masked = result["is_flagged"] and self._options.mask_flagged
        return Outcome(result["reward"], metrics | {"flagged": float(result["is_flagged"])}, result["parts"], masked)

    def _agent_of(self, task: Task) -> str:
        """Return the name of the agent server that plays a row."""
        match parse_cell(task.row.get("agent_ref")):
            case {"name": str(name)}:
                if name not in self._problems:
                    raise UserError(f"{task.location}, column 'agent_ref': {self._no_such_agent(name)}")
                return name
            case None | "" if self._options.agent:
                return self._options.agent
            case None | "" if len(self._problems) == 1:
                return next(iter(self._problems))
        raise UserError(
            f"{task.location} has no `agent_ref` with a `name`. Give it one, or set {self.key}.agent to one of: "
            f"{', '.join(self._problems)}"
        )

    def _no_such_agent(self, name: str) -> str:
        return f"{self.key}.config has no agent {name!r:.80}, only: {', '.join(self._problems)}"

    def _take_output(self, line: str) -> None:
        """Keep a line that Gym has printed. A server may only log a problem, such as a verdict it cannot read."""
        self._output.append(line)
        if self._is_playing and _PROBLEM.search(line):
            self._warn_once(f"Gym says: {abridged(line)}")

    def _warn_once(self, message: str) -> None:
        kind = re.sub(r"\d+", "", message)
        if kind not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(kind)
            log.warning("%s: %s", self.key, message)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Add Gym's last output to an error, since the cause of a server's failure is only there."""
        try:
            yield
        except UserError as error:
            if not self._output:
                raise
            raise UserError("\n".join([str(error), "NeMo Gym's output ended with:", *self._output.copy()])) from None


def _find_python(options: NemoGymConfig, key: str) -> Path:
    """Return the Python that the user has named, or else the one of Gym's own command."""
    if options.python:
        return given_python(options.python, f"{key}.python")
    command = shutil.which("gym")
    if not command:
        raise UserError(
            f"{key}.python: NeMo Gym's command `gym` is not on the PATH. Set this key to a Python that has Gym, "
            "such as the .venv/bin/python that `uv sync` makes in its checkout."
        )
    return given_python(str(Path(os.path.realpath(command)).with_name("python")), f"{key}.python")

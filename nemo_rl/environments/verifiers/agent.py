"""A verifiers environment as a run's agent and its data set."""

import asyncio
import logging
import re
from collections.abc import Iterator
from dataclasses import asdict
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

from nemo_rl.data.files import RawRow
from nemo_rl.data.questions import stable_hash
from nemo_rl.data.sources import Source
from nemo_rl.data.task import Task
from nemo_rl.environments.clock import paused
from nemo_rl.environments.harness.interface import Assignment, Harness, Outcome
from nemo_rl.environments.harness.process import WorkerProcess
from nemo_rl.environments.services import Services
from nemo_rl.environments.verifiers.program import Module, program_for
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

_ROWS_PER_REQUEST = 256


class VerifiersAgent(Harness):
    """Has verifiers play and score each episode. It keeps the tasks, and a row names one by its `verifiers_id`."""

    def __init__(self, services: Services) -> None:
        options = services.options.verifiers
        self.key = f"{services.key}.verifiers"
        self._background = services.background
        self._max_concurrent = options.max_concurrent
        # A semaphore works on one loop only, and the episodes get a new loop when the engines restart.
        self._places: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
        module = Module(str(options.id), self.key)
        settings = {
            "id": module.id,
            "args": options.args,
            "is_unprotected": services.options.sandbox.backend == "unprotected",
            "env_key": services.key,
        }
        self._worker = WorkerProcess(program_for(options, module, self.key), settings, self.key)
        self._background.at_the_end(self._worker.close)
        description = self._background.try_out(self._worker.start())
        self._sizes: dict[str, int] = description["sizes"]  # of the splits; a task set has one, with no name
        for notice in description["notices"]:
            log.warning("%s: %s", self.key, notice)
        self.fingerprint = [module.id, *(sha256(file.read_bytes()).hexdigest() for file in module.files)]

    def tasks(self) -> Source:
        """Return the environment's own rows."""
        first_contents: dict[int, str] = {}
        splits = {split: self._rows(split, first_contents) for split in self._sizes}
        return Source(splits[""]) if "" in splits else Source(splits=splits)

    def check(self, task: Task) -> None:
        self._locate(task)

    def _locate(self, task: Task) -> tuple[str, int]:
        """Return the split and the index of a row's task."""
        match = re.fullmatch(r"(?:(\w+)/)?([0-9]{1,18})", str(task.row.get("verifiers_id")))
        if not match or int(match[2]) >= self._sizes.get(match[1] or "", 0):
            raise UserError(
                f"{task.location} has no `verifiers_id` that names one of the environment's tasks. "
                "A verifiers environment plays its own, so leave data.dataset_name out."
            )
        return match[1] or "", int(match[2])

    async def play(self, assignment: Assignment) -> Outcome:
        split, index = self._locate(assignment.task)
        endpoint = asdict(assignment.endpoint)
        places = self._places.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._max_concurrent))
        with paused():
            await places.acquire()
        try:
            result = await self._background.call(self._worker.ask("play", split=split, index=index, endpoint=endpoint))
        finally:
            places.release()
        return Outcome(result["reward"], result["metrics"])

    def _rows(self, split: str, first_contents: dict[int, str]) -> Iterator[RawRow]:
        """Yield a split's rows. `first_contents` has, for each prompt, a hash of the first task that began with it."""
        for start in range(0, self._sizes[split], _ROWS_PER_REQUEST):
            stop = min(start + _ROWS_PER_REQUEST, self._sizes[split])
            rows: list[Any] = self._background.try_out(self._worker.ask("rows", split=split, start=start, stop=stop))
            for index, row in enumerate(rows, start):
                name = f"{split}/{index}" if split else str(index)
                prompt = row["prompt"]
                # Rows are held out by their prompts, and all the tasks of a game may open with the same one, or none.
                is_shared = first_contents.setdefault(stable_hash(prompt), row["content"]) != row["content"]
                if not (prompt and prompt[-1]["role"] == "user" and prompt[-1]["content"].strip()):
                    prompt = [*prompt, {"role": "user", "content": f"<the opening of task {name}>"}]
                elif is_shared:
                    prompt[-1]["content"] += f" <task {name}>"
                values = {"prompt": prompt, "answer": row["answer"], "verifiers_id": name, "task_hash": row["content"]}
                yield RawRow(values, f"task {name}")

"""A harness's process: its Python, its variables, and the lines of JSON that it exchanges with us."""

import asyncio
import itertools
import json
import os
import shutil
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from typing import Any

from nemo_rl.config.masking import mask
from nemo_rl.errors import ServiceError, UserError
from nemo_rl.proxy import loopback_without_a_proxy
from nemo_rl.tracking.text import printable

Json = dict[str, Any]

_SHARED_MODULES = Path(__file__).with_name("worker")
_MAX_LINE_BYTES = 256 << 20
_MAX_OUTPUT_LINE = 1 << 16  # characters; a longer line is passed on in pieces
_EXIT_SECONDS = 15.0
_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


@dataclass(frozen=True)
class Program:
    """What a harness's process runs.

    Attributes:
        name: The library's name, for messages.
        python: A Python that has the library.
        script: The worker, which calls `serve` of `worker/nrl_worker.py`.
        show: Takes each line that the process prints, with its control characters escaped.
        variables: Environment variables for which the user's own take precedence.
        import_folders: Folders to import from. They are a variable too, for the processes that the worker starts.
    """

    name: str
    python: Path
    script: Path
    show: Callable[[str], None]
    variables: Mapping[str, str] = field(default_factory=dict)
    import_folders: tuple[Path, ...] = ()


def given_python(path: str, key: str) -> Path:
    """Return the Python that the user has named at `key`."""
    found = shutil.which(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not found:
        raise UserError(f"{key}: {path} is not a program")
    return Path(found).absolute()


class WorkerProcess:
    """Sends requests to the worker, which is started again if it has died. Use it on one event loop only.

    Requests travel through a pipe, so neither the endpoint's keys nor the environment's arguments are on a command
    line.
    """

    def __init__(self, program: Program, settings: Json, key: str) -> None:
        """`settings` is the worker's first request, from which it loads the environment."""
        self._program = program
        self._settings = settings
        self._key = key
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Json | None]] = {}
        self._starting = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None
        self._reader: asyncio.Task[None] | None = None
        self._description: Json | None = None  # of the environment, once the current process has loaded it

    async def start(self) -> Json:
        """Have a process that has loaded the environment, and return what it says of it."""
        async with self._starting:
            if self._description is None:
                await self.close()
                await self._launch()
                self._description = await self._exchange("load", self._settings)
            return self._description

    async def ask(self, method: str, **arguments: Any) -> Any:
        """Return a request's result. Raise ServiceError for a failure, and UserError if no retry could help."""
        await self.start()
        return await self._exchange(method, arguments)

    async def close(self) -> None:
        """Let the worker clean up, and then end whatever is left of its process group."""
        process = self._process
        if process is None:
            return
        assert process.stdin and self._reader
        process.stdin.close()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        await self._reader
        self._process = None

    async def _launch(self) -> None:
        # Not a pipe of asyncio's, which would wait for every descendant that has inherited it.
        output, errors = os.pipe()
        Thread(target=self._show_output, args=(output,), daemon=True).start()
        try:
            self._process = await asyncio.create_subprocess_exec(
                self._program.python,
                self._program.script,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                env=self._variables(),
                limit=_MAX_LINE_BYTES,
                start_new_session=True,  # after Ctrl-C the run finishes its step, for which it needs the worker
            )
        except OSError as error:
            raise UserError(f"{self._key}.python: {error}") from None
        finally:
            os.close(errors)
        self._reader = asyncio.create_task(self._read(self._process))

    def _show_output(self, descriptor: int) -> None:
        """Pass on what the process prints, which may quote the policy."""
        with os.fdopen(descriptor, encoding="utf-8", errors="replace") as output:
            while line := output.readline(_MAX_OUTPUT_LINE):
                self._program.show(printable(mask(line.removesuffix("\n"))))

    def _variables(self) -> dict[str, str]:
        from uv import find_uv_bin

        program = self._program
        with loopback_without_a_proxy():
            variables = {**_NO_TELEMETRY, **program.variables, **os.environ}
        # Both libraries call uv. Where verifiers finds none, it downloads one into the user's home.
        folders = [str(program.python.parent), variables.get("PATH", os.defpath), str(Path(find_uv_bin()).parent)]
        variables["PATH"] = os.pathsep.join(folders)
        folders = [*map(str, program.import_folders), variables.get("PYTHONPATH", ""), str(_SHARED_MODULES)]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        return variables

    async def _exchange(self, method: str, arguments: Json) -> Any:
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            self._send({"number": number, "method": method, "arguments": arguments})
            reply = await answer
        except asyncio.CancelledError:
            self._send({"number": number, "method": "cancel"})
            raise
        finally:
            del self._waiting[number]
        if reply is None:
            raise ServiceError(f"{self._key}: the process that runs {self._program.name} has ended")
        if "refusal" in reply:
            raise UserError(f"{self._key}{reply['refusal']}")
        if "failure" in reply:
            raise ServiceError(f"{self._key}: {reply['failure']}")
        return reply["result"]

    def _send(self, request: Json) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps(request, default=str).encode() + b"\n")

    async def _read(self, process: asyncio.subprocess.Process) -> None:
        """Hand each reply to the request that waits for it. When the process ends, all of those get None."""
        assert process.stdout
        try:
            with suppress(ValueError):  # the last line of a process that was killed may be cut off
                async for line in process.stdout:
                    reply = json.loads(line)
                    answer = self._waiting.get(reply["number"])
                    if answer and not answer.done():
                        answer.set_result(reply)
        finally:
            self._description = None
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_result(None)

"""The process in which verifiers runs: its Python, its variables, and the lines of JSON that it exchanges with us."""

import asyncio
import itertools
import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from nemo_rl.config.services import VerifiersConfig
from nemo_rl.errors import ServiceError, UserError
from nemo_rl.own_python import OwnPython
from nemo_rl.proxy import loopback_without_a_proxy

Json = dict[str, Any]

# The worker builds on parts that verifiers does not promise to keep. 0.3.1 is the last with `load_environment`.
REQUIREMENT = "verifiers>=0.3.1,<=0.4.0"
_WORKER = Path(__file__).with_name("worker") / "main.py"
_MAX_LINE_BYTES = 256 << 20
_EXIT_SECONDS = 15.0
# A client that is given no address takes it from these, and else calls its maker's servers. No client can use this one.
_NO_ADDRESS = "unset://"
_DEFAULT_VARIABLES = {
    "OPENAI_BASE_URL": _NO_ADDRESS,
    "ANTHROPIC_BASE_URL": _NO_ADDRESS,
    "PRIME_INFERENCE_URL": _NO_ADDRESS,
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PRIME_DISABLE_VERSION_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


class Module:
    """The module of an environment: one that is installed, or the user's file or folder."""

    def __init__(self, reference: str, key: str) -> None:
        self.id = reference
        self.folder: Path | None = None  # from which a local module is imported
        self.files: list[Path] = []
        path = Path(os.path.expanduser(reference)).absolute()  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        if not (reference.endswith(".py") or reference.startswith(("/", ".", "~")) or path.is_dir()):
            return
        path = path.resolve()
        if path.is_dir() and not (path / "__init__.py").exists():  # a project, which holds a module of its own name
            package = path / path.name.replace("-", "_")
            path = package if package.is_dir() else package.with_suffix(".py")
        if not path.exists():
            raise UserError(f"{key}.id: there is no {path}")
        if not (path.stem.isidentifier() and path.stem.islower()):
            raise UserError(f"{key}.id: verifiers imports only modules whose names have small letters, digits and _")
        self.id = path.stem
        self.folder = path.parent
        self.files = sorted(path.rglob("*.py")) if path.is_dir() else [path]

    @property
    def is_classic(self) -> bool:
        """Whether it is a local module with a `load_environment`, which verifiers 0.4 no longer runs."""
        sources = b"\n".join(file.read_bytes() for file in self.files)
        return b"def load_environment(" in sources and b"verifiers.v1" not in sources


def find_python(options: VerifiersConfig, module: Module, key: str) -> Path:
    """Return the user's Python, or one that has verifiers and the `packages`."""
    if options.python:
        found = shutil.which(os.path.expanduser(options.python))  # noqa: PTH111 (as above)
        if not found:
            raise UserError(f"{key}.python: {options.python} is not a program")
        return Path(found).absolute()
    requirements = [REQUIREMENT]
    if module.is_classic:
        requirements.append("verifiers<0.4")
    stamps = []
    for package in options.packages:
        path = Path(package).absolute()
        if package.startswith("-"):
            raise UserError(f"{key}.packages: {package!r} is no package. uv reads its options from uv.toml.")
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a long name)
            requirements.append(f"--editable={path}")  # so that the user's later changes take effect
        elif os.path.isfile(path):  # noqa: PTH113
            requirements.append(str(path))
            stamps.append(sha256(path.read_bytes()).hexdigest())
        else:
            requirements.append(package)
    name = f"verifiers-{sha256(repr([requirements, stamps]).encode()).hexdigest()[:12]}"
    return OwnPython(name, requirements, "about 400 MB", key=f"{key}.packages", python_key=f"{key}.python").find()


class WorkerProcess:
    """Sends requests to the worker, which is started again if it has died. Use it on one event loop only.

    Requests travel through a pipe, so neither the endpoint's keys nor the environment's arguments are on a command
    line.
    """

    def __init__(self, python: Path, module: Module, settings: Json, key: str) -> None:
        """`settings` is the worker's first request, from which it loads the environment."""
        self._python = python
        self._module = module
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
        try:
            self._process = await asyncio.create_subprocess_exec(
                self._python,
                _WORKER,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=sys.__stderr__,  # in a notebook, `sys.stderr` has no file descriptor
                env=self._variables(),
                limit=_MAX_LINE_BYTES,
                start_new_session=True,  # after Ctrl-C the run finishes its step, for which it needs the worker
            )
        except OSError as error:
            raise UserError(f"{self._key}.python: {error}") from None
        self._reader = asyncio.create_task(self._read(self._process))

    def _variables(self) -> dict[str, str]:
        from uv import find_uv_bin

        with loopback_without_a_proxy():
            variables = _DEFAULT_VARIABLES | dict(os.environ)
        # Where verifiers finds no uv, it downloads one into the user's home.
        folders = [str(self._python.parent), variables.get("PATH", os.defpath), str(Path(find_uv_bin()).parent)]
        variables["PATH"] = os.pathsep.join(folders)
        if self._module.folder:  # as a variable, because a tool server is another process that imports the module
            folders = [str(self._module.folder), variables.get("PYTHONPATH", "")]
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
            raise ServiceError(f"{self._key}: the process that runs verifiers has ended")
        if "refusal" in reply:
            raise UserError(f"{self._key}{reply['refusal']}")
        if "failure" in reply:
            raise ServiceError(f"{self._key}: {reply['failure']}")
        return reply["result"]

    def _send(self, request: Json) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps(request).encode() + b"\n")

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

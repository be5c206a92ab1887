"""Where a program runs: in bubblewrap, on a SandboxFusion server, or, if the user insists, unprotected."""

import asyncio
import json
import logging
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib.resources import files
from subprocess import PIPE
from typing import Any, Literal, NamedTuple, Protocol

from nemo_rl.config.services import SandboxConfig
from nemo_rl.distributed.allocation import usable_cores
from nemo_rl.environments.calling import Background
from nemo_rl.environments.remote import RetryableError, ServiceClient
from nemo_rl.errors import ServiceError, UserError

log = logging.getLogger("nemo_rl")

_VARIABLES = {"PATH": "/usr/bin:/bin", "HOME": ".", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_SYSTEM_PATHS = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_PYTHON_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")

Status = Literal["ok", "error", "time", "memory", "processes", "output"]  # the last four name a limit that was hit


class Outcome(NamedTuple):
    """How a program ended, and what it printed."""

    status: Status
    stdout: str
    stderr: str


class Sandbox(Protocol):
    """Runs code that the model wrote."""

    async def run(self, code: str, stdin: str = "") -> Outcome:
        """Run Python code. A failure that is not the program's raises ServiceError."""


def open_sandbox(options: SandboxConfig, key: str, remote: ServiceClient, background: Background) -> Sandbox:
    """Return the sandbox that the options at the config's `key` describe, after running a trial program in it."""
    choices = f"Set {key}.url to a SandboxFusion server, or {key}.backend=unprotected to run the code as yourself."
    if options.backend == "unprotected":
        log.warning("%s.backend is unprotected: the model's code can use your files and your network.", key)
    elif not (options.url or shutil.which("bwrap")):
        raise UserError(f"{key}: a model's code needs a sandbox. Install bubblewrap (apt-get install it). {choices}")
    sandbox = _SandboxFusion(options, key, remote) if options.url else _LocalSandbox(options, key, background)
    try:
        trial = background.loop.run(sandbox.run("print(6 * 7)"))
        if trial.stdout.strip() != "42":
            raise ServiceError(f"{key}: a trial program ended with {trial.status}: {trial.stderr[-300:]!r}")
    except ServiceError as error:
        advice = "" if options.url else f"\nbubblewrap needs version 0.8 and user namespaces. {choices}"
        raise UserError(f"{error}{advice}") from error
    return sandbox


class _LocalSandbox:
    """Runs each program on this machine, under `scripts/supervisor.py`, which enforces the limits."""

    def __init__(self, options: SandboxConfig, key: str, background: Background) -> None:
        self._options = options
        self._key = key
        self._background = background
        self._semaphore = asyncio.Semaphore(options.max_concurrent or usable_cores())
        isolation = [] if options.backend == "unprotected" else _bubblewrap(options.memory_mib << 20)
        supervisor = files("nemo_rl.environments.scripts").joinpath("supervisor.py").read_text()
        self._command = [*isolation, sys.executable, "-I", "-S", "-c", supervisor]

    async def run(self, code: str, stdin: str = "") -> Outcome:
        options = self._options
        limits = {
            "memory": options.memory_mib << 20,
            "processes": options.max_processes,
            "output": options.max_output_bytes,
        }
        job = {"code": code, "stdin": stdin, "python": sys.executable, "timeout": options.timeout} | limits
        return await self._background.wait_for(self._supervised(json.dumps(job).encode()))

    async def _supervised(self, job: bytes) -> Outcome:
        async with self._semaphore:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                process = await asyncio.create_subprocess_exec(
                    *self._command, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=folder, env=_VARIABLES, process_group=0
                )
                try:
                    output, errors = await asyncio.wait_for(process.communicate(job), 5 * self._options.timeout + 60)
                except TimeoutError:
                    raise ServiceError(f"{self._key}: the sandbox hangs") from None
                finally:
                    with suppress(ProcessLookupError):
                        process.terminate()
                    await process.wait()
        if process.returncode:
            raise ServiceError(f"{self._key}: the sandbox failed: {errors.decode(errors='replace').strip()[-300:]!r}")
        return Outcome(*json.loads(output))


def _bubblewrap(scratch_bytes: int) -> list[str]:
    """Return a command that can read the system's programs and this Python, and write to two folders in memory."""
    python = [f"{prefix}/{part}" for prefix in dict.fromkeys([sys.base_prefix, sys.prefix]) for part in _PYTHON_PARTS]
    command = [str(shutil.which("bwrap")), "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    command += ["--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    for folder in ("/sandbox", "/dev/shm"):
        command += ["--size", str(scratch_bytes // 2), "--tmpfs", folder]
    for path in (*_SYSTEM_PATHS, *python):
        command += ["--ro-bind-try", path, path]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/sandbox"]


class _SandboxFusion:
    """Sends each program to a SandboxFusion server."""

    def __init__(self, options: SandboxConfig, key: str, remote: ServiceClient) -> None:
        self._options = options
        self._key = key
        self._remote = remote
        self._url = f"{str(options.url).rstrip('/').removesuffix('/run_code')}/run_code"

    async def run(self, code: str, stdin: str = "") -> Outcome:
        options = self._options
        body = {"code": code, "language": "python", "stdin": stdin}
        limits = {"run_timeout": options.timeout, "memory_limit_MB": options.memory_mib}
        return await self._remote.post(
            f"{self._key}.url", self._url, body | limits, self._read, more_seconds=options.timeout
        )

    def _read(self, reply: dict[str, Any]) -> Outcome:
        if reply["status"] == "SandboxError":
            raise RetryableError(f"the sandbox failed: {reply.get('message')!r:.200}")
        run = reply["run_result"]
        limit = self._options.max_output_bytes
        stdout = run.get("stdout") or ""
        stderr = run.get("stderr") or ""
        status: Status
        if run["status"] == "TimeLimitExceeded":
            status = "time"
        elif len(stdout) + len(stderr) > limit:
            status = "output"
        elif run["return_code"] != 0:
            status = "error"
        else:
            status = "ok"
        return Outcome(status, stdout[:limit], stderr[:limit])

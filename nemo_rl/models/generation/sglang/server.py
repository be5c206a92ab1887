"""Starting and stopping the processes of one SGLang server, which never outlive ours."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from nemo_rl.distributed.network import LOOPBACK
from nemo_rl.errors import RunError, UserError
from nemo_rl.models.generation.remote.http import ServerClient, ServerError
from nemo_rl.models.generation.sglang import launch

_START_SECONDS = 3600  # compiling kernels and capturing graphs can take much of this
_KEPT_LINES = 60
# From this line on the log is shown, because rank 0 may not learn why another rank failed.
_CRASH_MARKER = "hit an exception: Traceback (most recent call last):\n"
_LONGEST_TMPDIR = 50  # SGLang keeps Unix sockets there, and a socket's path has at most 107 bytes


class Server:
    """An SGLang server on loopback, with a random API key and a temporary folder of its own."""

    def __init__(self, show_log: bool) -> None:
        is_short = len(tempfile.gettempdir()) <= _LONGEST_TMPDIR
        self.folder = Path(tempfile.mkdtemp(prefix="sglang_", dir=None if is_short else "/tmp"))
        self._key = secrets.token_urlsafe()
        self._port = free_port(LOOPBACK)
        self._show_log = show_log
        self.http = ServerClient("SGLang", f"http://{LOOPBACK}:{self._port}", self._key)
        self._log_tail: deque[str] = deque(maxlen=_KEPT_LINES)
        self._started: list[subprocess.Popen[str]] = []
        self.stop = weakref.finalize(self, _stop, self._started, self.folder)

    def start(self, python: Path, arguments: dict[str, Any], variables: dict[str, str]) -> None:
        address = {"host": LOOPBACK, "port": self._port, "api_key": self._key, "admin_api_key": self._key}
        process = subprocess.Popen(
            [python, "-P", "-u", launch.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=variables | {"TMPDIR": str(self.folder)},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._started.append(process)
        self._reader = threading.Thread(
            target=_read_log, args=(process.stdout, self._log_tail, self._key, self._show_log), daemon=True
        )
        self._reader.start()
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin as stdin:
            json.dump({"parent": os.getpid(), "folder": str(self.folder), "arguments": arguments | address}, stdin)

    def wait_until_ready(self, path: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            self._raise_if_ended(within=0.25)
            with suppress(ServerError):
                self.http.get(path)
                return
        raise RunError(f"SGLang did not start in {_START_SECONDS} seconds:\n{''.join(self._log_tail)}")

    @contextmanager
    def with_server_log(self) -> Iterator[None]:
        """Add the end of the server's log to a `RunError` from the block, since the cause is usually there."""
        try:
            yield
        except RunError as error:
            if isinstance(error, ServerError) and error.status is None:
                self._raise_if_ended(within=10)
            raise RunError(f"{error}\n{''.join(self._log_tail)}".rstrip()) from None

    def _raise_if_ended(self, within: float) -> None:
        try:
            status = self._started[0].wait(within)
        except subprocess.TimeoutExpired:
            return
        self.stop()
        self._reader.join(5)
        if status == launch.MISTAKE and self._log_tail:
            raise UserError(self._log_tail[-1].strip())
        raise RunError(f"SGLang ended with status {status}:\n{''.join(self._log_tail)}".rstrip())


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as probe:
        return probe.getsockname()[1]


def _read_log(output: IO[str], lines: deque[str], key: str, show: bool) -> None:
    with output:
        for line in output:
            if line.startswith(("nanobind:", " - leaked", " - ... skipped")):  # dozens of these follow a crash
                continue
            lines.append(line.replace(key, "<hidden>"))
            show = show or line.endswith(_CRASH_MARKER)
            if show:
                sys.stderr.write(lines[-1])


def _stop(started: list[subprocess.Popen[str]], folder: Path) -> None:
    for process in started:
        launch.end(process.pid, str(folder))
        process.wait()
    shutil.rmtree(folder, ignore_errors=True)

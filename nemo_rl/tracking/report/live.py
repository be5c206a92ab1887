"""The server of `nemo-rl report --watch`. It listens on loopback, and only reads the run folders."""

import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from threading import Lock

import yaml

from nemo_rl.config.endpoint import is_loopback
from nemo_rl.config.masking import mask
from nemo_rl.errors import UserError
from nemo_rl.tracking.report import render_page
from nemo_rl.tracking.report.contents import describe_runs, describe_step, encode, run_folders
from nemo_rl.tracking.run_folder import KINDS

_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:]+)\]|(?P<name>[\w.-]+))(?::\d+)?")
_RUNS = re.compile(r"/runs(?:\?known=(?P<version>\w*))?")
_STEP = re.compile(rf"/runs/(?P<run>[0-9]{{1,9}})/(?P<kind>{'|'.join(KINDS)})/(?P<step>[0-9]{{1,18}})")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class LiveReport(ThreadingTCPServer):  # not an HTTPServer, which looks up this machine's name
    """Serves the report of run folders, which need not exist yet. Port 0 is any free one.

    The page at `/` asks for `/runs` every few seconds, and for `/runs/INDEX/KIND/STEP` to show one step's rollouts.
    """

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, paths: Sequence[Path], port: int = 0) -> None:
        self.folders = run_folders(paths)
        for folder in self.folders:
            if folder.path.is_file():
                raise UserError(f"{folder.path} is a file, not a run folder")
            folder.owner()  # which refuses the folder of a newer release
        self.page = render_page(None)
        self._lock = Lock()  # so that several open pages share one reading of the folders
        self._version = ""
        self._runs = ""
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise UserError(f"--port: cannot listen at port {port}: {error}") from error

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/"

    def runs_since(self, known: str | None) -> str | None:
        """Return the runs and their version as JSON, or None if the folders are still at the version `known`."""
        with self._lock:
            # The version is taken first, so what a run writes during the reading leads to another.
            stamps = [folder.stamps() for folder in self.folders]
            version = blake2b(repr(stamps).encode(), digest_size=8).hexdigest()
            if version == known:
                return None
            if version != self._version:
                self._runs = encode({"version": version, "runs": describe_runs(self.folders)})
                self._version = version
            return self._runs


class _Handler(BaseHTTPRequestHandler):
    server: LiveReport
    timeout = 60  # seconds, after which a silent connection gives up its thread

    def handle(self) -> None:
        with suppress(ConnectionError):  # the reader has closed the page
            super().handle()

    def do_GET(self) -> None:
        if not self._is_for_loopback():
            self._send(HTTPStatus.FORBIDDEN, "The report answers only to a loopback address.")
            return
        try:
            self._answer()
        except (ConnectionError, TimeoutError):
            raise
        except (UserError, OSError, yaml.YAMLError) as error:  # a new run may be moving an earlier one's files
            self._send(HTTPStatus.SERVICE_UNAVAILABLE, mask(str(error)))

    def _is_for_loopback(self) -> bool:
        """A web page can point a name of its own at this machine. The port may be any, as through an SSH tunnel."""
        host = _HOST.fullmatch(self.headers.get("Host", ""))
        return host is not None and is_loopback(host["ipv6"] or host["name"])

    def _answer(self) -> None:
        folders = self.server.folders
        if self.path == "/":
            self._send(HTTPStatus.OK, self.server.page, "text/html")
        elif asked := _RUNS.fullmatch(self.path):
            runs = self.server.runs_since(asked["version"])
            self._send(HTTPStatus.OK if runs else HTTPStatus.NO_CONTENT, runs or "", "application/json")
        elif (asked := _STEP.fullmatch(self.path)) and int(asked["run"]) < len(folders):
            groups = describe_step(folders[int(asked["run"])], asked["kind"], int(asked["step"]))
            self._send(HTTPStatus.OK, encode(groups), "application/json")
        else:
            self._send(HTTPStatus.NOT_FOUND, "There is only the report here.")

    def _send(self, status: HTTPStatus, text: str, content_type: str = "text/plain") -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Print no line for each request."""

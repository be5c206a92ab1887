"""As much of the Hugging Face Hub's API as downloads need, over local folders."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40
_URL = re.compile(r"/(api/)?(?:models/|datasets/)?([^/]+/[^/]+)(?:/(resolve|tree|revision|paths-info)/[^/]+/?(.*))?")


def _entry(file):
    return {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": COMMIT}


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        match = _URL.fullmatch(unquote(urlsplit(self.path).path))
        if not (match and match[2] in self.server.repositories):
            return self._send(b"", 404, "RepoNotFound")
        _, name, action, path = match.groups()
        files = {file.name: file for file in self.server.repositories[name].iterdir()}
        if action == "resolve" and path in files:
            return self._send(files[path].read_bytes())
        if path:
            return self._send(b"", 404, "EntryNotFound")
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            files = {key: files[key] for key in asked if key in files}
        about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
        answer = list(map(_entry, files.values())) if action in ("tree", "paths-info") else about
        self._send(json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def _send(self, body, status=200, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub(repositories):
    """Its URL. `repositories` has a flat folder for each id."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.repositories = repositories
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

"""As much of the Hugging Face Hub's API as downloads need, over local folders."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

_URL = re.compile(r"/(api/)?(?:models/|datasets/)?([^/]+/[^/]+)(?:/(resolve|tree|revision|paths-info)/([^/]+)/?(.*))?")


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


def _entry(file):
    return {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": commit_of(file)}


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, urlsplit(self.path).path))
        self._commit = ""
        if self.server.refusal:
            return self._send(b"", self.server.refusal)
        match = _URL.fullmatch(unquote(urlsplit(self.path).path))
        if not (match and match[2] in self.server.repositories):
            return self._send(b"", 404, "RepoNotFound")
        _, name, action, revision, path = match.groups()
        self.server.commits |= {commit_of(folder): folder for folder in self.server.repositories.values()}
        branch = name if revision in (None, "main") else f"{name}@{revision}"
        folder = self.server.repositories.get(branch) or self.server.commits.get(revision)
        if not folder:
            return self._send(b"", 404, "RevisionNotFound")
        self._commit = commit_of(folder)
        files = {file.name: file for file in folder.iterdir()}
        if action == "resolve" and path in files:
            return self._send(files[path].read_bytes())
        if path:
            return self._send(b"", 404, "EntryNotFound")
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            files = {key: files[key] for key in asked if key in files}
        about = {"id": name, "sha": self._commit, "siblings": [{"rfilename": key} for key in files]}
        answer = list(map(_entry, files.values())) if action in ("tree", "paths-info") else about
        self._send(json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def _send(self, body, status=200, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": self._commit}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub(repositories):
    """The server, with its `url` and its `requests`. `repositories` has a flat folder for each ID and ID@TAG."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.repositories, server.commits, server.requests = repositories, {}, []
        server.refusal = None  # a status with which to answer everything
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def using_hub(repositories, scratch):
    """Such a server as the Hub of this process and of those that it starts, with an empty cache."""
    with serving_hub(repositories) as server:
        cache, template = str(scratch / "hub"), server.url + "/{repo_id}/resolve/{revision}/{filename}"
        with (
            patch.dict(os.environ, HF_ENDPOINT=server.url, HF_HUB_CACHE=cache, NO_PROXY="127.0.0.1"),
            patch.multiple(constants, ENDPOINT=server.url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=cache),
            patch("huggingface_hub.hf_api.api.endpoint", server.url),
        ):
            yield server

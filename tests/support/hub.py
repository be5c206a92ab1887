"""As much of the Hugging Face Hub's API as downloads and pushes need, over local folders.

with logged_in_hub(tmp_path) as hub:
    assert main(["export", str(run), "--push-to-hub", "me/model"]) == 0
    pushed = hub.repositories["me/model"]  # a folder, which also loads as "me/model" within the block
"""

import base64
import hashlib
import json
import os
import re
import shutil
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit

import yaml
from huggingface_hub import constants

USER = "me"
TOKEN = "hf_" + "Writes0123456789" * 2
READ_TOKEN = "hf_" + "OnlyReads0123456" * 2

_URL = re.compile(r"/(api/)?(?:models/|datasets/)?([^/]+/[^/]+)(?:/(resolve|tree|revision|paths-info)/([^/]+)/?(.*))?")
_WRITE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+?)(?:/(preupload|commit)/main|\.git/info/lfs/objects/(batch))")
_ID = re.compile(r"([\w-]+/)?[\w.-]+")


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _entry(name, file):
    return {"type": "file", "path": name, "size": file.stat().st_size, "oid": commit_of(file)}


def _card_errors(card):
    """The Hub's rules for the fields of a card's header that name other repositories or give results."""
    header = yaml.safe_load(card.split("---\n")[1])
    results = [result for model in header.get("model-index", ()) for result in model["results"]]
    ids = [header.get("base_model", "none"), *header.get("datasets", ()), *(r["dataset"]["type"] for r in results)]
    errors = [f"{name!r} is not an id" for name in ids if not (isinstance(name, str) and _ID.fullmatch(name))]
    return errors + ["a result has no metrics" for result in results if not result["metrics"]]


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, urlsplit(self.path).path))
        self._commit = ""
        self._body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.server.refusal and self.server.refuses(self.command, path):
            return self._send(b"", self.server.refusal)
        if path == "/api/whoami-v2":
            return self._reply({"name": USER, "type": "user"}, 200 if self._token in (TOKEN, READ_TOKEN) else 401)
        if path == "/api/validate-yaml":
            errors = _card_errors(json.loads(self._body)["content"])
            return self._reply({"errors": [{"message": error} for error in errors]}, 400 if errors else 200)
        if path == "/api/repos/create":
            return self._create(json.loads(self._body))
        if self.command == "PUT":
            self.server.blobs[hashlib.sha256(self._body).hexdigest()] = self._body
            return self._send(b"")
        if checked := re.fullmatch(r"/api/models/(.+)/auth-check/write", path):
            return self._reply({}, 200 if self._may_write(checked[1]) else 403)
        if written := _WRITE.fullmatch(path):
            if not self._may_write(written[1]):
                return self._reply({}, 403)
            return getattr(self, f"_on_{written[2] or written[3]}")(written[1])
        return self._read(path)

    do_HEAD = do_POST = do_PUT = do_GET

    def _read(self, url):
        match = _URL.fullmatch(url)
        is_hidden = match and match[2] in self.server.private and self._token not in (TOKEN, READ_TOKEN)
        if is_hidden or not (match and match[2] in self.server.repositories):
            return self._send(b"", 404, "RepoNotFound")
        _, name, action, revision, path = match.groups()
        self.server.commits |= {commit_of(folder): folder for folder in self.server.repositories.values()}
        branch = name if revision in (None, "main") else f"{name}@{revision}"
        folder = self.server.repositories.get(branch) or self.server.commits.get(revision)
        if not folder:
            return self._send(b"", 404, "RevisionNotFound")
        self._commit = commit_of(folder)
        files = files_in(folder)
        if action == "resolve" and path in files:
            return self._send(files[path].read_bytes())
        if path:
            return self._send(b"", 404, "EntryNotFound")
        if action == "paths-info":
            files = {key: files[key] for key in parse_qs(self._body.decode())["paths"] if key in files}
        if action in ("tree", "paths-info"):
            return self._reply([_entry(*item) for item in files.items()])
        siblings = [{"rfilename": key} for key in files]
        self._reply({"id": name, "sha": self._commit, "private": name in self.server.private, "siblings": siblings})

    def _may_write(self, name):
        return self._token == TOKEN and name.startswith(f"{USER}/")

    def _create(self, asked):
        name = f"{asked['organization'] or USER}/{asked['name']}"
        if not self._may_write(name):
            return self._reply({"error": "You don't have the rights to create a model under this namespace"}, 403)
        if name in self.server.repositories:
            return self._reply({"error": "You already created this model repo", "url": self._url_of(name)}, 409)
        self.server.repositories[name] = folder = Path(tempfile.mkdtemp(dir=self.server.storage))
        (folder / ".gitattributes").write_text("*.safetensors filter=lfs diff=lfs merge=lfs -text\n")
        if asked.get("visibility") == "private" or asked.get("private"):
            self.server.private.add(name)
        self._reply({"url": self._url_of(name)})

    def _on_preupload(self, name):
        paths = [file["path"] for file in json.loads(self._body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self._reply({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def _on_batch(self, name):
        objects = json.loads(self._body)["objects"]
        for wanted in objects:
            if wanted["oid"] not in self.server.blobs:
                wanted["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{wanted['oid']}"}}
        self._reply({"objects": objects})

    def _on_commit(self, name):
        header, *operations = map(json.loads, self._body.splitlines())
        parent = self.server.repositories[name]
        if header["value"].get("parentCommit", commit_of(parent)) != commit_of(parent):
            return self._reply({"error": "A commit has happened since"}, 412)
        folder = shutil.copytree(parent, Path(tempfile.mkdtemp(dir=self.server.storage)), dirs_exist_ok=True)
        for kind, value in ((operation["key"], operation["value"]) for operation in operations):
            file = folder / value["path"]
            file.parent.mkdir(parents=True, exist_ok=True)
            if kind == "deletedFile":
                file.unlink()
            else:
                file.write_bytes(
                    base64.b64decode(value["content"]) if kind == "file" else self.server.blobs[value["oid"]]
                )
        self.server.repositories[name] = folder
        self._reply({"commitUrl": f"{self._url_of(name)}/commit/{commit_of(folder)}", "commitOid": commit_of(folder)})

    def _url_of(self, name):
        return f"{self.server.url}/{name}"

    def _reply(self, value, status=200):
        self._send(json.dumps(value).encode(), status)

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
    """The server, with its `url` and its `requests`. `repositories` has a folder for each ID and ID@TAG."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.repositories, server.commits, server.requests = repositories, {}, []
        server.private, server.blobs = set(), {}  # the IDs that need a token, and large files by their hashes
        server.refusal = None  # a status with which to answer the requests that `refuses` names
        server.refuses = lambda method, path: True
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
            patch("transformers.utils.hub._hf_api", None, create=True),  # which would keep an earlier server's address
        ):
            yield server


@contextmanager
def logged_in_hub(scratch, repositories=None):
    """Like `using_hub`, as the user "me". Each commit is a new folder in `repositories`, and is kept in `scratch`.

    Weights go by Git LFS, since the server does not speak Xet.
    """
    with (
        using_hub(dict(repositories or {}), scratch) as server,
        patch.dict(os.environ, HF_TOKEN=TOKEN, HF_HUB_DISABLE_XET="1"),
        patch.object(constants, "HF_HUB_DISABLE_XET", True),
    ):
        server.storage = tempfile.mkdtemp(prefix="pushed_", dir=scratch)
        yield server

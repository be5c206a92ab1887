"""Local copies of files that fsspec reaches by URL."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.proxy import proxy_for

_TRANSFERS = 8  # files at a time


def is_url(name: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]*(://|::)", name) is not None


def cache_folder(kind: str) -> Path:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "nemo_rl", kind)


def list_files(url: str) -> list[str]:
    """The URLs of a file, of a glob's matches, or of all that is in a folder, in order."""
    with _storage(url) as (storage, path):
        is_pattern = "*" in path or "[" in path
        # A web server calls a folder's page a file, and offers a file's links as its children.
        is_file = not is_pattern and PurePosixPath(path).suffix and storage.isfile(path)
        found = [path] if is_file else storage.glob(path) if is_pattern else storage.find(path)
        if not found:
            raise FileNotFoundError
    # Hosts and credentials are not part of a path, so each URL is built from the one given.
    fixed = re.split(r"[*\[]", path)[0].rstrip("/")
    start = re.split(r"[*\[]", url)[0].rstrip("/")
    return sorted(start + name.removeprefix(fixed) for name in found if ".." not in name.split("/"))


def exists(url: str) -> bool:
    """Whether a file is there. Storage that grants access to only some folders may refuse to say, which is a no."""
    with _storage(url) as (storage, path):
        try:
            return storage.exists(path)
        except PermissionError:
            return False


def download_folder(url: str, folder: Path) -> None:
    """Copy all that lies under `url` into `folder`."""

    def download(file: str) -> None:
        target = folder / file.removeprefix(url).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        with _storage(file) as (storage, path):
            storage.get_file(path, os.fspath(target))

    transfer_all(download, list_files(url))


def fetch_file(url: str) -> Path:
    folder, _, name = url.rpartition("/")
    return fetch(folder, [url]) / name


def fetch(url: str, files: list[str]) -> Path:
    """Copy `files`, which lie under the folder `url`, to the cache, and return that folder's copy."""
    folder = cache_folder("downloads") / hashlib.sha256(url.encode()).hexdigest()[:16] / PurePosixPath(url).name

    def update(file: str) -> None:
        target = folder / file.removeprefix(url).lstrip("/")
        with _storage(file) as (storage, path):
            stamp = target.with_name(f".{target.name}.version")
            version = storage.ukey(path)
            # Over HTTP that key is of the address alone, so it cannot tell a changed file.
            if file.startswith("http") or not (target.exists() and stamp.exists() and stamp.read_text() == version):
                target.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
                    storage.get_file(path, os.fspath(Path(scratch, "file")))
                    Path(scratch, "file").replace(target)
                stamp.write_text(version)

    transfer_all(update, files)
    return folder


def transfer_all(transfer: Callable[[str], None], files: Iterable[str]) -> None:
    """Call `transfer` on several files at a time. After a failure no more are begun, and the first is raised.

    Python would not exit before a `ThreadPoolExecutor` had finished its files, so Ctrl-C would wait for the network.
    """
    waiting: SimpleQueue[str] = SimpleQueue()
    for file in dict.fromkeys(files):
        waiting.put(file)
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                transfer(waiting.get_nowait())
            except Empty:
                return
            except BaseException as error:
                failures.append(error)

    threads = [Thread(target=work, name="transfer", daemon=True) for _ in range(min(_TRANSFERS, waiting.qsize()))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as interrupt:
        failures.append(interrupt)
        raise
    if failures:
        raise failures[0]


@contextmanager
def _storage(url: str) -> Iterator[tuple[Any, str]]:
    import fsspec

    options = {}
    try:
        proxy = proxy_for(url) if url.startswith(("http://", "https://")) else None
        if proxy:
            if not proxy.startswith(("http://", "https://")):
                raise ValueError("its proxy is not an HTTP proxy. Set one, or add the host to NO_PROXY.")
            options["proxy"] = proxy  # fsspec's client ignores the variables
        yield fsspec.url_to_fs(url, **options)
    except Exception as error:  # each storage's client has errors of its own
        message = _why_unread(error)
        if "proxy" in options:  # aiohttp's errors quote its URL, with the password
            message = re.sub(r"(?<=://)\S*@", "", message)
            raise UserError(f"{url}: {message} (asked through the proxy)") from None
        raise UserError(f"{url}: {message}") from error


def _why_unread(error: Exception) -> str:
    if not isinstance(error, FileNotFoundError):
        return f"cannot be read: {error}"
    if error.__cause__:
        return f"no such file or folder ({error.__cause__})"
    return "no such file or folder"

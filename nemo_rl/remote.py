"""Local copies of files that fsspec reaches by URL.

fsspec's own caches (`filecache`, `simplecache`) cannot serve here. They keep all files flat in one folder, while
transformers and our checkpoints need a folder's files side by side under their own names. They also download
straight to the final name, so a killed download or a second process can leave or see half a file.
"""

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

_PARALLEL_TRANSFERS = 8  # files at a time


def is_url(name: str) -> bool:
    """Return whether a name is a URL, such as `s3://bucket/key` or fsspec's chained `zip::s3://...`."""
    return re.match(r"[a-z][a-z0-9+]*(://|::)", name) is not None


def cache_folder(kind: str) -> Path:
    """Return the folder for one kind of our cached files, inside Hugging Face's cache."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "nemo_rl", kind)


def list_files(url: str) -> list[str]:
    """Return the sorted URLs of the files that a URL names: one file, a glob's matches, or all in a folder."""
    with _storage(url) as (storage, path):
        if "*" in path or "[" in path:
            found = storage.glob(path)
        # The suffix is checked, because a web server calls a folder's page a file. And `find` cannot come first,
        # because it offers a file's links as its children.
        elif PurePosixPath(path).suffix and storage.isfile(path):
            found = [path]
        else:
            found = storage.find(path)
        if not found:
            raise FileNotFoundError
    # Hosts and credentials are not part of a path, so each URL is built from the one given.
    path_prefix = re.split(r"[*\[]", path)[0].rstrip("/")
    url_prefix = re.split(r"[*\[]", url)[0].rstrip("/")
    # A name with `..` could make a download land outside its folder.
    safe_names = [name for name in found if ".." not in name.split("/")]
    return sorted(url_prefix + name.removeprefix(path_prefix) for name in safe_names)


def exists(url: str) -> bool:
    """Return whether a file exists. If the storage denies access to it, it counts as missing."""
    with _storage(url) as (storage, path):
        try:
            return storage.exists(path)
        except PermissionError:
            return False


def download_folder(url: str, folder: Path) -> None:
    """Download every file under `url` into `folder`."""

    def download(file: str) -> None:
        target = folder / file.removeprefix(url).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        with _storage(file) as (storage, path):
            storage.get_file(path, os.fspath(target))

    transfer_all(download, list_files(url))


def fetch_file(url: str) -> Path:
    """Copy one file to the cache, and return the copy's path."""
    folder, _, name = url.rpartition("/")
    return fetch(folder, [url]) / name


def fetch(url: str, files: list[str]) -> Path:
    """Download `files`, which are URLs under the folder `url`, to the cache, and return the local folder."""
    url_hash = hashlib.sha256(url.encode()).hexdigest()[:16]
    folder = cache_folder("downloads") / url_hash / PurePosixPath(url).name

    def update(file: str) -> None:
        _update_copy(file, folder / file.removeprefix(url).lstrip("/"))

    transfer_all(update, files)
    return folder


def _update_copy(url: str, target: Path) -> None:
    """Download a file to `target`, unless the copy there is of the file's current version."""
    with _storage(url) as (storage, path):
        version_file = target.with_name(f".{target.name}.version")
        version = storage.ukey(path)
        has_versions = not url.startswith("http")  # over HTTP, `ukey` depends on the address alone
        if has_versions and target.exists() and version_file.exists() and version_file.read_text() == version:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
            partial = Path(scratch, "file")
            storage.get_file(path, os.fspath(partial))
            partial.replace(target)
        version_file.write_text(version)


def transfer_all(transfer: Callable[[str], None], files: Iterable[str]) -> None:
    """Call `transfer` on several files at a time. The first error stops new transfers, and is raised.

    This uses daemon threads, because Python waits at exit for a `ThreadPoolExecutor`, which would delay Ctrl-C.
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

    num_threads = min(_PARALLEL_TRANSFERS, waiting.qsize())
    threads = [Thread(target=work, name="transfer", daemon=True) for _ in range(num_threads)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as interrupt:
        failures.append(interrupt)  # so that the threads start no more files
        raise
    if failures:
        raise failures[0]


@contextmanager
def _storage(url: str) -> Iterator[tuple[Any, str]]:
    """Yield a URL's fsspec file system and its path there. An error in the block becomes a `UserError`."""
    import fsspec

    options = {}
    try:
        proxy = proxy_for(url) if url.startswith(("http://", "https://")) else None
        if proxy:
            if not proxy.startswith(("http://", "https://")):
                raise ValueError("its proxy is not an HTTP proxy. Set one, or add the host to NO_PROXY.")
            options["proxy"] = proxy  # fsspec's client ignores HTTP_PROXY and HTTPS_PROXY
        yield fsspec.url_to_fs(url, **options)
    except Exception as error:  # each storage's client has errors of its own
        message = _describe_failure(error)
        if "proxy" in options:  # aiohttp's errors quote its URL, with the password
            message = re.sub(r"(?<=://)\S*@", "", message)
            raise UserError(f"{url}: {message} (requested through the proxy)") from None
        raise UserError(f"{url}: {message}") from error


def _describe_failure(error: Exception) -> str:
    if not isinstance(error, FileNotFoundError):
        return f"cannot be read: {error}"
    if error.__cause__:
        return f"no such file or folder ({error.__cause__})"
    return "no such file or folder"

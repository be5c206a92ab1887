"""Running a pass over rows, or replaying its result and its warnings from the cache."""

import hashlib
import json
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TypeVar

from nemo_rl.config.data import DataConfig
from nemo_rl.data.cache.entry import UntrustedEntry, read_entry, write_entry
from nemo_rl.data.disk_list import DiskList
from nemo_rl.remote import cache_folder
from nemo_rl.user_code.installed import OUR_FOLDER

log = logging.getLogger("nemo_rl")

T = TypeVar("T")

# The code of every pass is in these folders, or at the top of the package. Editing a loss therefore costs no new pass.
_OUR_CODE = ("config", "data", "environments", "user_code")
# These read files, render chats, tokenise them or parse answers.
_PACKAGES = (
    *("datasets", "json-stream", "json-stream-rs-tokenizer", "numpy", "openpyxl", "pyarrow"),
    *("jinja2", "sentencepiece", "tiktoken", "tokenizers", "transformers"),
    *("latex2sympy2-extended", "math-verify", "sympy"),
)


def folder_of(config: DataConfig) -> Path:
    """Return the folder of the cache: `data.cache_dir`, or else one in Hugging Face's cache."""
    return Path(config.cache_dir).expanduser() if config.cache_dir else cache_folder("rows")


def cached(rows: Sequence[Any], name: str, settings: Any, compute: Callable[[], T]) -> T:
    """Return the result of a pass over some rows, from the cache if it has been made before.

    Only a run's own data is cached. Other rows, such as those that a loop brings in each step, seldom come again.

    Args:
        rows: What `compute` goes through.
        name: What the pass does. It begins the name of its file.
        settings: All else that the result depends on, as plain values that JSON can hold.
        compute: Makes the pass. What it logs is logged again when it is replayed. If it raises, nothing is stored.

    Example:
        longest = cached(tasks, "longest", [column], lambda: max(len(task.row[column]) for task in tasks))
    """
    if not (isinstance(rows, DiskList) and rows.cache_folder and len(rows)):
        return compute()
    return cached_in(rows.cache_folder, name, lambda: [rows.digest, settings], compute)


def cached_in(folder: Path, name: str, inputs: Callable[[], Any], compute: Callable[[], T]) -> T:
    """Do as `cached`, for a pass whose rows are in files. `inputs` returns all that the result depends on.

    It is called again after the pass. If a file has changed meanwhile, the result is of neither version, and is not
    stored.
    """
    key = _key(name, inputs())
    # The key also hides the secrets in the file, so the file's name must not give it away.
    file = folder / f"{name}-{hashlib.sha256(key).hexdigest()[:32]}.entry"
    try:
        stored = read_entry(file, key)
    except UntrustedEntry as error:
        _warn_once(f"not loading what is cached in {folder}, because {error}. Set it to a folder of your own.")
        return compute()
    if stored:
        result, messages = stored
        for level, message in messages:
            log.log(level, "%s", message)
        return result

    with _recording_log() as messages:
        result = compute()
    if _key(name, inputs()) == key:
        try:
            write_entry(file, key, (result, messages))
        except OSError as error:  # the run has its rows, and a cluster's nodes may well have a cache that is read-only
            _warn_once(f"cannot write to {folder}: {error.strerror}. The next launch will prepare the rows again.")
    return result


def _key(name: str, inputs: Any) -> bytes:
    # A program that has turned warnings off records none, and a later launch must not miss them for that.
    records_warnings = log.isEnabledFor(logging.WARNING)
    return hashlib.sha256(json.dumps([name, inputs, _code_hash(), records_warnings]).encode()).digest()


@cache
def _code_hash() -> str:
    """Return a hash of our own code for rows, and of the versions of Python and of the packages that it calls."""
    files = list(OUR_FOLDER.glob("*.py"))
    for folder in _OUR_CODE:
        files += [file for file in (OUR_FOLDER / folder).rglob("*") if file.suffix in (".py", ".jinja")]
    digest = hashlib.sha256(repr([sys.version_info[:2], *map(_version, _PACKAGES)]).encode())
    for file in sorted(files):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # only some tokenizers need sentencepiece or tiktoken
        return None


@contextmanager
def _recording_log() -> Iterator[list[tuple[int, str]]]:
    """Yield a list that gains the level and the text of each message that this thread logs within the block."""
    messages: list[tuple[int, str]] = []
    thread = threading.get_ident()

    def record(message: logging.LogRecord) -> bool:
        if message.thread == thread:
            messages.append((message.levelno, message.getMessage()))
        return True

    log.filters.insert(0, record)  # before the filters that change or drop a message, which will see the replay too
    try:
        yield messages
    finally:
        log.removeFilter(record)


@cache
def _warn_once(problem: str) -> None:
    log.warning("data.cache_dir: %s", problem)

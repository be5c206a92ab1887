"""Models on the Hugging Face Hub, each pinned to one commit and read from its folder in the cache.

Given a Hub id, transformers asks the Hub about every file each time that it loads anything. Given a folder, it asks
nothing, so a cluster's workers stay within the Hub's rate limit.
"""

import errno
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from filelock import FileLock
from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.errors import (
    HfHubHTTPError,
    IncompleteSnapshotError,
    RevisionNotFoundError,
    RevisionResolutionError,
)

from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

CONFIG_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")  # with tokenizers and templates
SMALL_FILES = (*CONFIG_FILES, "adapter_model.safetensors")  # whose tensors' shapes change the model's config
_IN_SUBFOLDERS = tuple(f"*/{pattern}" for pattern in SMALL_FILES if pattern != "*.jinja")

_commits: dict[str, str] = {}  # each name as it was given, with any branch or tag -> its commit


def repository_of(name: str) -> str:
    """Return the `ORG/MODEL` of `ORG/MODEL@REVISION`."""
    return name.partition("@")[0]


def cache_folder(name: str) -> Path:
    """Return the folder in the cache that holds all revisions of a model."""
    return Path(constants.HF_HUB_CACHE, f"models--{repository_of(name).replace('/', '--')}").expanduser().absolute()


def pin(name: str) -> str:
    """Turn `ORG/MODEL` or `ORG/MODEL@REVISION` into `ORG/MODEL@COMMIT`. The Hub is asked once in a run."""
    repository, _, revision = name.partition("@")
    if name not in _commits:
        try:
            commit = _resolve(repository, revision or None)
        except RevisionResolutionError as error:
            raise UserError(f"there is no folder {name}, and the Hub cannot be asked for it: {error}") from error
        if commit == revision:  # it is pinned already
            return name
        _commits[name] = commit
    return f"{repository}@{_commits[name]}"


def _resolve(repository: str, revision: str | None) -> str:
    """Return the revision's commit. If the Hub refuses, as at its rate limit or without a token, the cache may know."""
    try:
        return HfApi().resolve_revision(repository, revision=revision).resolved
    except RevisionNotFoundError:
        raise
    except HfHubHTTPError as refusal:
        try:
            commit = HfApi().resolve_revision(repository, revision=revision, local_files_only=True).resolved
        except RevisionResolutionError:
            raise refusal from None
        status = refusal.response.status_code
        log.warning("The Hub answered %s about %s, so this run takes the commit in the cache.", status, repository)
        return commit


@contextmanager
def pinning(commits: Mapping[str, str]) -> Iterator[None]:
    """Keep the pins of one run for the block. Names in `commits` keep those commits, and others are resolved anew."""
    _commits.clear()
    _commits.update(commits)
    _download.cache_clear()  # the cache on the disk may have been emptied since
    try:
        yield
    finally:
        _commits.clear()


def pinned_commits() -> dict[str, str]:
    """Return the commit of each name that this run has pinned."""
    return dict(_commits)


def download_small_files(pinned: str) -> Path:
    """Download the model's configs, tokenizer and templates, and return its folder."""
    return _download(pinned, SMALL_FILES, _IN_SUBFOLDERS)


def download_configs(pinned: str) -> Path:
    """Like `download_small_files`, but without even an adapter's weights."""
    return _download(pinned, CONFIG_FILES, _IN_SUBFOLDERS)


def download_weights(pinned: str) -> None:
    """Add the weights to the model's folder. A repository often has them in several formats, and one is enough."""
    folder = download_small_files(pinned)
    index = folder / "model.safetensors.index.json"
    names = {"model.safetensors"}
    if index.exists():
        names.update(json.loads(index.read_bytes())["weight_map"].values())
    _download(pinned, tuple(sorted(names)))
    if not any((folder / name).exists() for name in names):
        _download(pinned, ("pytorch_model*.bin",))


@lru_cache
def _download(pinned: str, patterns: tuple[str, ...], ignored: tuple[str, ...] = ()) -> Path:
    """Download the files that match `patterns` and not `ignored`, and return the commit's folder in the cache."""
    repository, _, commit = pinned.partition("@")
    # One of a node's workers fetches what is missing, and the others then find it in the cache.
    with FileLock(Path(tempfile.gettempdir(), f"nemo_rl_{os.getuid()}_{commit}.lock")):
        try:
            folder = snapshot_download(
                repository,
                revision=commit,
                allow_patterns=list(patterns),
                ignore_patterns=list(ignored),
                local_files_only=constants.HF_HUB_OFFLINE,
            )
        except OSError as error:
            # A cache that transformers filled lacks the small files that it did not need. Where we cannot add them,
            # because we are offline or the cache is read-only, what is there has to do.
            cannot_add = isinstance(error, IncompleteSnapshotError) or error.errno in (errno.EACCES, errno.EROFS)
            cached = cache_folder(repository) / "snapshots" / commit
            if cannot_add and any(cached.glob("*")):
                return cached
            raise
    return Path(folder)

"""The models that a run began with. Its checkpoints name them, so that it resumes with the very same.

Planning needs these models, and comes before the run opens its folders. So this module reads only a checkpoint's
manifest. If the checkpoint is in remote storage, it also downloads the run's copies of its models.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.base_models import copies_needed, download_copies
from nemo_rl.checkpoint.mirror import newest_at
from nemo_rl.checkpoint.store import MANIFEST, CheckpointStore, read_manifest
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.slurm_job import is_requeued
from nemo_rl.errors import UserError
from nemo_rl.models.copies import InitialModel, ModelCopies, hash_of
from nemo_rl.models.hub import pinned_commits, pinning
from nemo_rl.models.names import relocated
from nemo_rl.models.recipe import Recipe
from nemo_rl.remote import fetch_file, is_url
from nemo_rl.runtime.plan.resumed import resuming

_PREFIX = "the commit of "
_UNREADABLE = (UserError, OSError, ValueError, KeyError, TypeError)


def describe_commits() -> dict[str, str]:
    """Return the commits that this run has pinned, as entries of its description."""
    return {_PREFIX + name: commit for name, commit in pinned_commits().items()}


@contextmanager
def first_models(config: RunConfig, *, only_looking: bool = False) -> Iterator[None]:
    """Within the block, resolve the run's model names to the versions in the checkpoint that it will resume from.

    With `only_looking`, as for a plan, no copies are made, and checkpoints in remote storage do not count.
    """
    resumed = None if config.algorithm == "eval" else _checkpoint_to_resume(config, reads_urls=not only_looking)
    folder, state = resumed or (config.save_dir, {})
    description = state.get("description", {})
    commits = {key.removeprefix(_PREFIX): commit for key, commit in description.items() if key.startswith(_PREFIX)}
    copies = ModelCopies(None if only_looking else config.save_dir, _starts(folder, state))
    with pinning(commits), copies.in_use(), resuming(folder, description) if resumed else nullcontext():
        yield


def _starts(folder: Path, state: dict[str, Any]) -> dict[str, InitialModel]:
    """Return the local models that a checkpoint's run began with, by their keys."""
    if "models" in state:
        starts = {key: InitialModel(**saved) for key, saved in state["models"].items()}
        return {key: start._replace(name=relocated(start.name, folder / "policy")) for key, start in starts.items()}
    with suppress(OSError, KeyError):  # format 2 names only the policy's
        description = state["description"]
        name = Recipe.load(folder / "policy").name
        if name.startswith("/"):
            given = hash_of(description["policy.model_name"])
            return {"policy.model_name": InitialModel(given, name, description["the initial model"])}
    return {}


def _checkpoint_to_resume(config: RunConfig, *, reads_urls: bool) -> tuple[Path, dict[str, Any]] | None:
    """Return a checkpoint's folder and state. Whatever is wrong with it is reported when the run opens it."""

    def newest(location: str | None) -> tuple[Path, dict[str, Any]] | None:
        if location and is_url(location):
            return _newest_remote(location) if reads_urls else None
        return _newest_local(Path(location).expanduser()) if location else None

    options = config.checkpoint
    if options.resume == "auto" or is_requeued():
        own = newest(str(config.save_dir)) or newest(options.url)
        if own and (options.resume == "auto" or own[1].get("slurm_job") == os.environ["SLURM_JOB_ID"]):
            return own
    return newest(options.load_path if options.resume in ("auto", "never") else options.resume)


def _newest_local(path: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the newest readable checkpoint at `path`: a checkpoint, a folder of checkpoints or a run folder."""
    steps = CheckpointStore(path).steps() or CheckpointStore(path / "checkpoints").steps()
    for folder in [path, *reversed(steps)]:
        with suppress(*_UNREADABLE):
            return folder, read_manifest(folder)["state"]
    return None


def _newest_remote(location: str) -> tuple[Path, dict[str, Any]] | None:
    """Fetch only the manifest and the run's copies of its models, which this machine may never have had."""
    try:
        url = newest_at(location)
        folder = fetch_file(f"{url}/{MANIFEST}").parent
        state = read_manifest(folder)["state"]
    except _UNREADABLE:
        return None
    download_copies(url, copies_needed(state), beside=folder)
    return folder, state

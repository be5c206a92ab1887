"""The commits of a run's Hub models. Its checkpoints hold them, so that it resumes with the models that it began with.

They are needed to plan the run, which comes before it opens its folders. So this reads a manifest and nothing else.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.mirror import newest_at
from nemo_rl.checkpoint.store import MANIFEST, CheckpointStore, read_manifest
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.slurm_job import is_requeued
from nemo_rl.errors import UserError
from nemo_rl.models.hub import pinned_commits
from nemo_rl.remote import fetch_file, is_url

_PREFIX = "the commit of "


def describe_commits() -> dict[str, str]:
    """Return the commits that this run has pinned, as entries of its description."""
    return {_PREFIX + name: commit for name, commit in pinned_commits().items()}


def commits_to_resume_with(config: RunConfig) -> dict[str, str]:
    """Return the commits in the checkpoint that the run will go on from, by the models' names."""
    description = _state_to_resume(config).get("description", {})
    return {key.removeprefix(_PREFIX): commit for key, commit in description.items() if key.startswith(_PREFIX)}


def _state_to_resume(config: RunConfig) -> dict[str, Any]:
    options = config.checkpoint
    if options.resume == "auto" or is_requeued():
        own = _newest_state(str(config.save_dir)) or _newest_state(options.url)
        if own and (options.resume == "auto" or own.get("slurm_job") == os.environ["SLURM_JOB_ID"]):
            return own
    return _newest_state(options.load_path if options.resume in ("auto", "never") else options.resume)


def _newest_state(location: str | None) -> dict[str, Any]:
    """Whatever is wrong with a checkpoint is reported when the run opens it."""
    if not location:
        return {}
    for folder in _manifest_folders(location):
        with suppress(UserError, OSError, ValueError, KeyError, TypeError):
            return read_manifest(folder)["state"]
    return {}


def _manifest_folders(location: str) -> list[Path]:
    """List where the manifests of a checkpoint, a folder of checkpoints or a run folder may be, the newest first."""
    if is_url(location):
        with suppress(UserError):
            return [fetch_file(f"{newest_at(location)}/{MANIFEST}").parent]
        return []
    path = Path(location).expanduser()
    steps = CheckpointStore(path).steps() or CheckpointStore(path / "checkpoints").steps()
    return [path, *reversed(steps)]

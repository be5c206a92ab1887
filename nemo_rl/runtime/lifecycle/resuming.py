"""Choosing the checkpoint that a run resumes from, and which of its parts to load."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.archive import Archive
from nemo_rl.checkpoint.changes import described_now, refuse_changes
from nemo_rl.checkpoint.digests import is_digest, is_digest_of
from nemo_rl.checkpoint.mirror import newest_at
from nemo_rl.checkpoint.store import Check, Checkpoint, find_checkpoint, read_manifest
from nemo_rl.config.checkpoint import CheckpointConfig
from nemo_rl.distributed.slurm_job import is_requeued
from nemo_rl.errors import UserError
from nemo_rl.remote import fetch, is_url, list_files

log = logging.getLogger("nemo_rl")


@dataclass(frozen=True)
class Start:
    """Where a run starts: at a checkpoint, or by default at the initial model."""

    checkpoint: Checkpoint | None = None
    is_own: bool = False  # it is in this run's folder of checkpoints
    with_optimizer: bool = True
    schedule_start: int = 0  # the step after which the learning rate's schedule began

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @classmethod
    def at(
        cls, checkpoint: Checkpoint, archive: Archive, options: CheckpointConfig, description: dict[str, Any]
    ) -> "Start":
        """Return the start at a checkpoint, without the parts that the options say not to load.

        A part is left out only once. If every requeue left it out again, the result would depend on the scheduler.
        `description` is this run's.
        """
        is_own = archive.holds(checkpoint)
        state = checkpoint.state
        left_out = set(options.not_loaded)
        if is_own:
            left_out -= set(state.get("not_loaded", ()))
        with_optimizer = "optimizer" not in left_out and any("/optimizer/" in name for name in checkpoint.files)
        saved = described_now(checkpoint, description)
        for key in _optimizer_keys(description["the algorithm"]):
            # AdamW's moments carry over between its two precisions, but say nothing of Muon's momentum.
            if with_optimizer and _is_muon(saved[key]) != _is_muon(description[key]):
                log.warning("%s has changed, and neither of Muon and AdamW can use the other's state.", key)
                with_optimizer = False
        with_schedule = "scheduler" not in left_out and "schedule_start" in state
        for part, is_loaded in [("optimizer's state", with_optimizer), ("learning rate's schedule", with_schedule)]:
            if not is_loaded:
                log.warning("The %s starts afresh after step %d.", part, checkpoint.step)
        schedule_start = state["schedule_start"] if with_schedule else checkpoint.step
        return cls(checkpoint, is_own, with_optimizer, schedule_start)

    def state_dict(self, options: CheckpointConfig) -> dict[str, Any]:
        """Return what a checkpoint must record for `Start.at` and `protected_steps` to read later."""
        schedule = {"schedule_start": self.schedule_start} if options.save_scheduler else {}
        saving = {"not_loaded": options.not_loaded, "keep_last": options.keep_last}
        return schedule | saving | {"slurm_job": os.environ.get("SLURM_JOB_ID")}


def find_start(options: CheckpointConfig, archive: Archive, description: dict[str, Any], check: Check) -> Start:
    """Choose where the run starts. `check` stands in for reading the shards of a checkpoint on the disk."""
    found = _choose(options, archive, check)
    if not found:
        for part in options.not_loaded:
            log.warning("checkpoint.load_%s has no effect: this run starts from no checkpoint.", part)
        return Start()
    algorithm = description["the algorithm"]
    saved_algorithm = found.state["description"]["the algorithm"]
    if saved_algorithm != algorithm:
        raise UserError(
            f"{found.folder} is a checkpoint of {saved_algorithm}. To go on from it with {algorithm}, give it "
            "as policy.model_name, and give this run another name or logger.log_dir."
        )
    if not options.allow_changes:
        refuse_changes(described_now(found, description), description, str(found.folder))
    return Start.at(found, archive, options, description)


def protected_steps(start: Start, archive: Archive, options: CheckpointConfig, best: int | None) -> frozenset[int]:
    """Return the earlier checkpoints that the current settings did not make, and so must not remove.

    They are those saved under another `keep_last`, one that was the best by another measure, and other runs'.
    """
    if not (start.checkpoint and start.is_own):
        return frozenset()
    state = start.checkpoint.state
    earlier = {step for step in archive.steps() if step <= start.step}
    keep_last = state["keep_last"] if "keep_last" in state else start.checkpoint.options()["checkpoint"]["keep_last"]
    if keep_last != options.keep_last:
        return frozenset(earlier)
    protected = set(state.get("protected", ()))
    if (earlier_best := state.get("best", {}).get("step")) != best:
        protected.add(earlier_best)
    for step in archive.store.written():
        with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged one is of no use to anyone
            if read_manifest(archive.store.path(step))["state"]["run_id"] != state["run_id"]:
                protected.add(step)
    return frozenset(earlier & protected)


def _optimizer_keys(algorithm: str) -> list[str]:
    """Return the key of the optimizer of each model that an algorithm trains."""
    keys = [f"{algorithm}.optimizer"]
    if algorithm == "ppo":
        keys.append("ppo.critic.optimizer")
    return keys


def _is_muon(optimizer: Any) -> bool:
    """Return whether a description's optimizer is Muon. One that an environment variable gave is there as a digest."""
    return is_digest_of(optimizer, "muon") if is_digest(optimizer) else optimizer == "muon"


def _choose(options: CheckpointConfig, archive: Archive, check: Check) -> Checkpoint | None:
    """Return the run's own newest checkpoint, or else the one that `resume` or `load_path` names, if any."""
    is_auto = options.resume == "auto"
    job = os.environ.get("SLURM_JOB_ID")
    # A requeued job has the same command, and must not start afresh or go back a second time.
    own = archive.newest(check) if is_auto or is_requeued() else None
    if own and (is_auto or own.state.get("slurm_job") == job):
        if options.load_path:
            log.warning("checkpoint.load_path has no effect: this run has checkpoints of its own.")
        return own
    if options.resume not in ("auto", "never"):
        return _open(options.resume, "checkpoint.resume", archive, check)
    return _open(options.load_path, "checkpoint.load_path", archive, check) if options.load_path else None


def _open(name: str, key: str, archive: Archive, check: Check) -> Checkpoint:
    """Open the checkpoint at a path or a URL. `key` is the option that names it, for messages."""
    try:
        if is_url(name):
            url = newest_at(name)
            if archive.mirror and (own := re.fullmatch(rf"{re.escape(archive.mirror.url)}/step_(\d+)", url)):
                return Checkpoint.open(archive.fetch(int(own[1])), check=check)
            return Checkpoint.open(fetch(url, list_files(url)), check=check)
        return find_checkpoint(Path(name).expanduser().resolve(), unread=(), check=check)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error

"""This process's Slurm job: when it ends, and the folder through which its processes communicate."""

import math
import os
import subprocess
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from nemo_rl.config.cluster import ClusterConfig

FOLDER_VARIABLE = "NRL_JOB_DIR"

_SQUEUE_SECONDS = 10


@dataclass(frozen=True)
class JobFolder:
    """The folder that the batch script creates, whose files are messages between the job's processes."""

    path: Path

    @classmethod
    def current(cls) -> "JobFolder | None":
        return cls(Path(os.environ[FOLDER_VARIABLE])) if os.environ.get(FOLDER_VARIABLE) else None

    def write(self, name: str, text: str) -> None:
        """Write a file atomically, so that only this user can read it."""
        partial = self.path / f".{uuid.uuid4().hex}"
        partial.touch(0o600)
        partial.write_text(text)
        partial.replace(self.path / name)

    def read_all(self, pattern: str) -> list[str]:
        """Return the contents of the matching files. It lists the folder, because NFS caches that a file is missing."""
        return [path.read_text() for path in sorted(self.path.iterdir()) if path.match(pattern)]

    def read(self, name: str) -> str | None:
        return next(iter(self.read_all(name)), None)


def is_in_a_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def is_requeued() -> bool:
    return is_in_a_job() and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def job_end_time() -> float | None:
    """Return the Unix time at which the job ends: infinity if it has no limit, and None if Slurm does not answer.

    The batch script asks for us, because a container has no `squeue`.
    """
    answer = None
    if folder := JobFolder.current():
        with suppress(OSError):  # on NFS, a file that is replaced while it is read
            answer = folder.read("end_time")
    answer = (answer or _ask_squeue()).strip()
    if not answer:
        return None
    return float(answer) if answer.isdecimal() else math.inf


def _ask_squeue() -> str:
    # Slurm gives its jobs this variable. Without a config, squeue would search DNS for a controller.
    if not (is_in_a_job() and "SLURM_CONF" in os.environ):
        return ""
    job = os.environ["SLURM_JOB_ID"]
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # one task of an array has the whole array's number
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%e"]
    variables = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        done = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=_SQUEUE_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.partition("\n")[0]  # a heterogeneous job has a line for each part


class Job(BaseModel):
    """The Ray cluster that the batch script started for a job."""

    address: str
    num_nodes: int
    cpus: int  # on each node
    gpus: int
    options: ClusterConfig  # with which Ray was started

    @classmethod
    def at(cls, address: str | None) -> "Job | None":
        """Return this process's job if `address` refers to its cluster, and None otherwise."""
        folder = JobFolder.current()
        text = folder.read("job") if folder else None
        job = cls.model_validate_json(text) if text else None
        return job if job and address in (job.address, "auto") else None

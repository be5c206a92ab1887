"""What the processes of a Slurm job tell each other, through a folder that the batch script makes."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from nemo_rl.config.cluster import ClusterConfig

FOLDER_VARIABLE = "NRL_JOB_DIR"


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @classmethod
    def current(cls) -> "JobFolder | None":
        return cls(Path(os.environ[FOLDER_VARIABLE])) if os.environ.get(FOLDER_VARIABLE) else None

    def write(self, name: str, text: str) -> None:
        partial = self.path / f".{uuid.uuid4().hex}"
        partial.touch(0o600)
        partial.write_text(text)
        partial.replace(self.path / name)

    def read_all(self, pattern: str) -> list[str]:
        """By listing the folder, as NFS would go on saying that a file which it has once missed is not there."""
        return [path.read_text() for path in sorted(self.path.iterdir()) if path.match(pattern)]

    def read(self, name: str) -> str | None:
        return next(iter(self.read_all(name)), None)


class Job(BaseModel):
    """The Ray cluster of a job."""

    address: str
    num_nodes: int
    cpus: int  # on each node
    gpus: int
    options: ClusterConfig  # with which Ray was started

    @classmethod
    def at(cls, address: str | None) -> "Job | None":
        """This process's job, if that is what the address names."""
        folder = JobFolder.current()
        text = folder.read("job") if folder else None
        job = cls.model_validate_json(text) if text else None
        return job if job and address in (job.address, "auto") else None


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"

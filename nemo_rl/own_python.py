"""Building a Python environment for a package whose pinned versions conflict with ours, such as SGLang.

Each build goes into a new folder, and the link `current` points to the last complete one. So an interrupted build is
never used, and a rebuild does not disturb a run that is using the old one.
"""

import fcntl
import logging
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from nemo_rl.config.section import is_switched_on
from nemo_rl.errors import UserError
from nemo_rl.remote import cache_folder

log = logging.getLogger("nemo_rl")

_LEASE = "in_use.lock"

_leases: dict[Path, IO[str]] = {}  # shared locks that mark an environment as in use until this process ends


@dataclass(frozen=True)
class OwnPython:
    """A Python environment in the user's cache, which uv builds when it is first needed.

    Attributes:
        name: The start of its folder's name. Other requirements need another name.
        requirements: The arguments of `uv pip install`.
        cost: What a build takes, such as "about 9 GB and a few minutes".
        key: The config key that asks for it, for messages.
        python_key: The config key with which the user can name a Python instead.
    """

    name: str
    requirements: Sequence[str]
    cost: str
    key: str
    python_key: str

    def find(self) -> Path:
        """Return the environment's Python. If there is none, one process builds it and others wait."""
        home = self._home
        try:
            home.mkdir(parents=True, exist_ok=True)
            with (home / "build.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                current = home / "current"
                if not self.built() or _is_to_be_rebuilt(current):
                    built = self._build()
                    current.unlink(missing_ok=True)
                    current.symlink_to(built.name)
                folder = current.resolve()
                if folder not in _leases:
                    _leases[folder] = (folder / _LEASE).open("a+")
                    fcntl.flock(_leases[folder], fcntl.LOCK_SH)
                _remove_unused(home)
        except OSError as error:
            raise UserError(
                f"{self.key}: cannot keep a Python environment in {home}: {error}. "
                "Set HF_ASSETS_CACHE to use another folder."
            ) from error
        return folder / "bin/python"

    def built(self) -> Path | None:
        """Return the environment's Python, if it has been built."""
        python = self._home / "current/bin/python"
        return python if python.exists() else None

    @property
    def _home(self) -> Path:
        name = f"{self.name}-{sys.implementation.cache_tag}-{platform.machine()}"
        return cache_folder("environments").absolute() / name

    def _build(self) -> Path:
        from uv import find_uv_bin  # only building needs it

        home = self._home
        packages = " ".join(self.requirements)
        log.warning("Building an environment for %s in %s. It takes %s.", packages, home, self.cost)
        folder = Path(tempfile.mkdtemp(prefix="build_", dir=home))
        # `--project` keeps out the settings of whatever project the run was started in. The user's own still apply.
        uv = [find_uv_bin(), "--quiet", "--project", str(home)]
        create = ["venv", "--python", sys.executable, str(folder)]
        install = ["pip", "install", "-p", str(folder / "bin/python"), *self.requirements]
        for command in (create, install):
            done = subprocess.run([*uv, *command], capture_output=True, text=True, check=False)
            if done.returncode:
                shutil.rmtree(folder)
                raise UserError(
                    f"{self.key}: uv could not install {packages}:\n{done.stderr.strip()}\n"
                    f"To use an environment that already has it, set {self.python_key}."
                )
        return folder


def _is_to_be_rebuilt(current: Path) -> bool:
    """Return whether the user asked for a rebuild that has not happened yet.

    All of a run's workers start before any of them builds, so a build that is newer than this process is this run's.
    """
    asked = is_switched_on("NRL_FORCE_REBUILD_VENVS")
    return asked and current.lstat().st_mtime < psutil.Process().create_time()


def _remove_unused(home: Path) -> None:
    """Delete the builds on which no process holds a lock."""
    for folder in home.glob("build_*"):
        if folder.resolve() in _leases:
            continue
        with (folder / _LEASE).open("a") as lease:
            try:
                fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
        shutil.rmtree(folder, ignore_errors=True)

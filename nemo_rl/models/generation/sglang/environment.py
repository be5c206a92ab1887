"""Building SGLang's own Python environment, which it needs because its pinned versions conflict with ours and vLLM's.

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
from pathlib import Path
from typing import IO

import psutil

from nemo_rl.config.section import is_switched_on
from nemo_rl.errors import UserError
from nemo_rl.remote import cache_folder

log = logging.getLogger("nemo_rl")

REQUIREMENT = "sglang==1.0.1"
_LEASE = "in_use.lock"

_leases: dict[Path, IO[str]] = {}  # shared locks that mark an environment as in use until this process ends


def find_python(requirement: str = REQUIREMENT) -> Path:
    """Return the Python of an environment that has `requirement`.

    If there is none, one process builds it and others wait.
    """
    home = _home(requirement)
    try:
        home.mkdir(parents=True, exist_ok=True)
        with (home / "build.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            current = home / "current"
            if not (current / "bin/python").exists() or _is_to_be_rebuilt(current):
                built = _build(home, requirement)
                current.unlink(missing_ok=True)
                current.symlink_to(built.name)
            folder = current.resolve()
            if folder not in _leases:
                _leases[folder] = (folder / _LEASE).open("a+")
                fcntl.flock(_leases[folder], fcntl.LOCK_SH)
            _remove_unused(home)
    except OSError as error:
        raise UserError(
            f"cannot keep SGLang's environment in {home}: {error}. Set HF_ASSETS_CACHE to use another folder."
        ) from error
    return folder / "bin/python"


def built_python() -> Path | None:
    """Return the Python of the environment, if one has been built."""
    python = _home(REQUIREMENT) / "current/bin/python"
    return python if python.exists() else None


def is_built() -> bool:
    return built_python() is not None


def _home(requirement: str) -> Path:
    name = f"{requirement.replace('==', '-')}-{sys.implementation.cache_tag}-{platform.machine()}"
    return cache_folder("environments").absolute() / name


def _is_to_be_rebuilt(current: Path) -> bool:
    """Return whether the user asked for a rebuild that has not happened yet.

    All of a run's workers start before any of them builds, so a build that is newer than this process is this run's.
    """
    asked = is_switched_on("NRL_FORCE_REBUILD_VENVS")
    return asked and current.lstat().st_mtime < psutil.Process().create_time()


def _build(home: Path, requirement: str) -> Path:
    from uv import find_uv_bin  # only building needs it

    log.warning("Building an environment for %s in %s. It takes about 9 GB and a few minutes.", requirement, home)
    folder = Path(tempfile.mkdtemp(prefix="build_", dir=home))
    python = str(folder / "bin/python")
    for command in (["venv", "--python", sys.executable, str(folder)], ["pip", "install", "-p", python, requirement]):
        # `--project` keeps out the settings of whatever project the run was started in. The user's own still apply.
        done = subprocess.run(
            [find_uv_bin(), "--quiet", "--project", str(home), *command], capture_output=True, text=True, check=False
        )
        if done.returncode:
            shutil.rmtree(folder)
            raise UserError(
                f"generation.backend: uv could not install {requirement}:\n{done.stderr.strip()}\n"
                "To use an environment that already has it, set generation.sglang_cfg.python."
            )
    return folder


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

"""The optional dependencies: which packages each extra needs, and how to install them in this environment."""

import shlex
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

_PROJECT = Path(__file__).parents[1] / "pyproject.toml"  # exists only in a clone of the repository

# This is a dependency group, not an extra, so that `--all-extras` leaves it out. Its packages are repeated here because
# an installed package keeps no record of its groups.
TRANSFORMER_ENGINE = "transformer-engine"
_GROUPS = {
    TRANSFORMER_ENGINE: [
        "transformer-engine[core-cu13,pytorch]>=2.12,<2.13; sys_platform == 'linux' and python_version >= '3.12'"
    ]
}


def requirements(extra: str) -> list[Requirement]:
    """Return the packages that an extra needs on this platform and Python. The extra `""` means the core packages."""

    def applies(needed: Requirement, extra: str) -> bool:
        return not needed.marker or needed.marker.evaluate({"extra": extra})

    if extra in _GROUPS:
        return [each for each in map(Requirement, _GROUPS[extra]) if applies(each, "")]
    declared = map(Requirement, metadata.requires("nemo-rl") or [])
    needed = [each for each in declared if applies(each, extra)]
    if extra:
        return [each for each in needed if not applies(each, "")]
    return needed


def how_to_install(extra: str) -> str:
    """Return a sentence for an error message that says how to install an extra."""
    if not requirements(extra):
        return "It is not made for this platform or this Python."
    command, place = _installer(extra)
    if extra != TRANSFORMER_ENGINE:
        return f"Run `{shlex.join(command)}`{place}."
    # The CUDA toolkit lacks these headers, and torch's wheels have them.
    wheels = Path(sysconfig.get_path("purelib"), "nvidia")
    headers = shlex.quote(f"{wheels}/cudnn/include:{wheels}/nccl/include")
    return f"With g++ and the CUDA 13 toolkit, run `CPATH={headers} {shlex.join(command)}`{place}."


def _installer(extra: str) -> tuple[list[str], str]:
    """Return the command, and the words that say where to run it."""
    is_uv = "uv" in (metadata.distribution("nemo-rl").read_text("INSTALLER") or "")
    if is_uv and _PROJECT.is_file():
        command = ["uv", "sync", "--inexact"]
        if extra:
            command += ["--group" if extra in _GROUPS else "--extra", extra]
        return command, f" in {_PROJECT.parent}"
    command = [sys.executable, "-m", "uv", "pip", "install"] if is_uv else [sys.executable, "-m", "pip", "install"]
    # List the packages instead of `nemo-rl[extra]`, because an index may hold another project with our name.
    for package in requirements(extra):
        options = f"[{','.join(sorted(package.extras))}]" if package.extras else ""
        command.append(f"{package.name}{options}{package.specifier}")
    if extra == TRANSFORMER_ENGINE:  # it must be compiled against the torch that will load it
        return [*command, "--no-build-isolation"], ", after installing setuptools, wheel and ninja"
    return command, ""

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
    if extra in _GROUPS:
        packages = [Requirement(text) for text in _GROUPS[extra]]
        return [package for package in packages if _is_needed(package, extra="")]
    declared = [Requirement(text) for text in metadata.requires("nemo-rl") or []]
    needed = [package for package in declared if _is_needed(package, extra)]
    if not extra:
        return needed
    # The core packages are needed with any extra, and are not part of it.
    return [package for package in needed if not _is_needed(package, extra="")]


def _is_needed(package: Requirement, extra: str) -> bool:
    """Return whether installing this extra on this platform and Python installs the package."""
    return not package.marker or package.marker.evaluate({"extra": extra})


def how_to_install(extra: str) -> str:
    """Return a sentence for an error message that says how to install an extra."""
    if not requirements(extra):
        return "It is not made for this platform or this Python."
    command, where = _install_command(extra)
    if extra != TRANSFORMER_ENGINE:
        return f"Run `{shlex.join(command)}`{where}."
    # The CUDA toolkit lacks these headers, and torch's wheels have them.
    wheels = Path(sysconfig.get_path("purelib"), "nvidia")
    headers = shlex.quote(f"{wheels}/cudnn/include:{wheels}/nccl/include")
    return f"With g++ and the CUDA 13 toolkit, run `CPATH={headers} {shlex.join(command)}`{where}."


def _install_command(extra: str) -> tuple[list[str], str]:
    """Return the command that installs an extra, and a phrase that says where or when to run it."""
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

"""The packages of each extra, and the command that installs them beside this copy of the library."""

import shlex
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

_PROJECT = Path(__file__).parents[1] / "pyproject.toml"  # which only a clone has

# A dependency group, so that `--all-extras` leaves it out. An installed package keeps no record of its groups.
TRANSFORMER_ENGINE = "transformer-engine"
_GROUPS = {
    TRANSFORMER_ENGINE: [
        "transformer-engine[core-cu13,pytorch]>=2.12,<2.13; sys_platform == 'linux' and python_version >= '3.12'"
    ]
}


def requirements(extra: str) -> list[Requirement]:
    """On this platform and Python. Those of the extra `""` are always needed."""

    def applies(needed: Requirement, extra: str) -> bool:
        return not needed.marker or needed.marker.evaluate({"extra": extra})

    if extra in _GROUPS:
        return [each for each in map(Requirement, _GROUPS[extra]) if applies(each, "")]
    declared = map(Requirement, metadata.requires("nemo-rl") or [])
    return [each for each in declared if applies(each, extra) and not (extra and applies(each, ""))]


def how_to_install(extra: str) -> str:
    if not (needed := requirements(extra)):
        return "It is not made for this platform or this Python."
    is_uv = "uv" in (metadata.distribution("nemo-rl").read_text("INSTALLER") or "")
    if is_uv and _PROJECT.is_file():
        command = ["uv", "sync", "--inexact"]
        if extra:
            command += ["--group" if extra in _GROUPS else "--extra", extra]
        return f"Run `{shlex.join(command)}` in {_PROJECT.parent}."
    # By their own names, since an index may hold another project under ours.
    names = [
        each.name + f"[{','.join(sorted(each.extras))}]" * bool(each.extras) + str(each.specifier) for each in needed
    ]
    install = [sys.executable, "-m", "uv", "pip", "install"] if is_uv else [sys.executable, "-m", "pip", "install"]
    if extra == TRANSFORMER_ENGINE:  # it must be compiled against the torch that will load it
        tools = shlex.join([*install, "cuda-toolkit[cccl,crt,nvcc]", "ninja", "setuptools", "wheel"])
        build = shlex.join([*install, "--no-build-isolation", *names])
        return f"Run `{tools} && NVTE_BUILD_USE_NVIDIA_WHEELS=1 {build}`."
    return f"Run `{shlex.join([*install, *names])}`."

"""The packages of each extra, and the command that installs them beside this copy of the library."""

import shlex
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

_PROJECT = Path(__file__).parents[1] / "pyproject.toml"  # which only a clone has


def requirements(extra: str) -> list[Requirement]:
    """On this platform and Python. Those of the extra `""` are always needed."""

    def applies(needed: Requirement, extra: str) -> bool:
        return not needed.marker or needed.marker.evaluate({"extra": extra})

    declared = map(Requirement, metadata.requires("nemo-rl") or [])
    return [each for each in declared if applies(each, extra) and not (extra and applies(each, ""))]


def how_to_install(extra: str) -> str:
    if not (needed := requirements(extra)):
        return "It is not made for this platform or this Python."
    is_uv = "uv" in (metadata.distribution("nemo-rl").read_text("INSTALLER") or "")
    if is_uv and _PROJECT.is_file():
        return f"Run `uv sync --inexact{f' --extra {extra}' * bool(extra)}` in {_PROJECT.parent}."
    # By their own names, since an index may hold another project under ours.
    names = [each.name + f"[{','.join(each.extras)}]" * bool(each.extras) + str(each.specifier) for each in needed]
    return f"Run `{shlex.join([sys.executable, '-m', *['uv'] * is_uv, 'pip', 'install', *names])}`."

"""Telling the user's own code from that of Python and of installed packages."""

import sys
import sysconfig
from functools import cache
from pathlib import Path

OUR_FOLDER = Path(__file__).parents[1]


@cache
def is_installed_file(file: str) -> bool:
    """Whether a source file belongs to Python, to an installed package or to this library."""
    path = Path(file)
    if file.startswith("<frozen ") or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return path.is_relative_to(OUR_FOLDER) or path.is_relative_to(sysconfig.get_path("stdlib"))


def is_installed_module(name: str) -> bool:
    """Whether a module belongs to Python, to an installed package or to this library."""
    module = sys.modules.get(name)
    if module is None or name == "__main__":  # in a notebook, `__main__` has the file of Jupyter's launcher
        return False
    attributes = getattr(module, "__dict__", {})
    location = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    if location:
        return is_installed_file(location)
    package, is_within, _ = name.rpartition(".")
    return is_installed_module(package) if is_within else name in sys.builtin_module_names

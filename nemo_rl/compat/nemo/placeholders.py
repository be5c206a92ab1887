"""The models and files that NeMo RL's recipes leave to whoever launches them."""

import re
from pathlib import Path

from nemo_rl.compat.recipe import Missing


def require_path(name: str | None, key: str, what: str) -> str:
    """Return a path or a Hub id. Ask for it if the recipe has null, a placeholder or a sentence on where to get it."""
    if name is None:
        raise Missing(f"{key} needs {what}, which the recipe leaves open. Give it with {key}=VALUE.")
    if re.search(r"\s|^/path/to/", name) and not Path(name).expanduser().exists():
        raise Missing(f"{key} needs {what} in place of {name!r:.120}. Give it with {key}=VALUE.")
    return name

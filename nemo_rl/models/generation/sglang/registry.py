"""Choosing SGLang's model for a policy, and finding out whether it has one, without starting a server."""

import re
import subprocess
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.families import family_of, is_listed
from nemo_rl.models.generation.engine_model import EngineModel

_PRINT_LOCATION = "import importlib.util; print(importlib.util.find_spec('sglang').origin)"
_ENTRY_CLASSES = re.compile(r"^EntryClass = (\[[^\]]*\]|\w+)", re.MULTILINE)


def engine_model(config: Any) -> EngineModel:
    """Return the model that SGLang is to build. Of a multimodal one, that is the language model wherever it can be."""
    return EngineModel(config, with_towers=family_of(config).sglang_needs_whole_model)


def check(config: Any, python: Path) -> None:
    """Raise a `UserError` if the SGLang in this Python can run the model with neither its code nor transformers'."""
    if is_listed(config):
        return
    model = engine_model(config)
    if not model.runs_on_generic_code and model.architecture not in _architectures(python):
        raise UserError(
            f"generation.backend: SGLang cannot run {config.model_type} models ({model.architecture}). "
            "Set generation.backend=builtin."
        )


def _architectures(python: Path) -> set[str]:
    """Return the names that SGLang's models register. Its own registry imports them all, which needs a GPU."""
    done = subprocess.run([python, "-I", "-c", _PRINT_LOCATION], capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"generation.sglang_cfg.python: {python} has no SGLang")
    names: set[str] = set()
    for file in Path(done.stdout.strip()).parent.glob("srt/models/**/*.py"):
        for entry in _ENTRY_CLASSES.findall(file.read_text(encoding="utf-8")):
            names.update(re.findall(r"\w+", entry))
    return names

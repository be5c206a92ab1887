"""Models that transformers does not implement, and that bring their own code in their folder.

That code runs only inside `trusting(True)`. A run enters the block while it plans, and each `Recipe` that is made there
carries the permission to the workers. The code is read from the folder of the pinned model, so it is pinned with it.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from nemo_rl.errors import UserError

_is_trusted = ContextVar("trust_remote_code", default=False)


@contextmanager
def trusting(trust_remote_code: bool) -> Iterator[None]:
    """Allow or forbid models' own code within the block."""
    token = _is_trusted.set(trust_remote_code)
    try:
        yield
    finally:
        _is_trusted.reset(token)


def is_trusted() -> bool:
    """Return whether models' own code may run here."""
    return _is_trusted.get()


def has_own_code(config: Any) -> bool:
    """Return whether a loaded config is that of a model which runs on the code in its folder."""
    return config.model_type not in CONFIG_MAPPING and bool(getattr(config, "auto_map", None))


def config_needs_own_code(files: str) -> bool:
    """Return whether a model's config needs the code in its folder, and refuse it if that code may not run."""
    settings = _read(Path(files, "config.json"))
    model_type = settings.get("model_type")
    if not model_type or model_type in CONFIG_MAPPING:
        return False
    classes = settings.get("auto_map") or {}
    if "AutoConfig" not in classes:
        raise UserError(f"this version of transformers does not know the model_type {model_type!r}")
    _require_trust(f"{model_type} models", [classes[name] for name in classes if name != "AutoTokenizer"])
    return True


def tokenizer_needs_own_code(files: str) -> bool:
    """Return whether a tokenizer needs the code in its folder, and refuse it if that code may not run."""
    settings = _read(Path(files, "tokenizer_config.json"))
    classes = settings.get("auto_map") or {}
    if isinstance(classes, dict):  # older files hold only the list of the tokenizer's classes
        classes = classes.get("AutoTokenizer")
    name = settings.get("tokenizer_class")
    if not classes or not name or tokenizer_class_from_name(name.removesuffix("Fast")):
        return False
    _require_trust(f"the tokenizer {name}", [each for each in classes if each])
    return True


def copy_code(source: str, target: Path) -> None:
    """Copy a model's code from one folder to another. transformers would save only that of the config."""
    for path in Path(source).glob("*.py"):
        shutil.copyfile(path, target / path.name)


def _require_trust(what: str, class_references: list[str]) -> None:
    if not is_trusted():
        raise UserError(
            f"transformers does not implement {what}, so the code in the model's folder would have to run. "
            "Read that code, and set policy.trust_remote_code=true if you trust it."
        )
    for reference in class_references:
        repository, is_elsewhere, _ = reference.partition("--")
        if is_elsewhere:
            raise UserError(
                f"the code of {what} is in the repository {repository}, whose revision cannot be pinned. "
                f"Copy it into the model's folder, and remove '{repository}--' from auto_map."
            )


def _read(path: Path) -> dict[str, Any]:
    """Read a file of settings. If it is missing, transformers will say so."""
    return json.loads(path.read_bytes()) if path.exists() else {}

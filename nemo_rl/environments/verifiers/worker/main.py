"""The program that runs in verifiers' Python.

The files of this folder import each other, `nrl_worker` and verifiers, and nothing of `nemo_rl`.
"""

import importlib
import importlib.metadata
import importlib.util
import logging
import random
from pathlib import Path
from typing import Any

from nrl_worker import Json, Refusal, serve


def load(settings: Json) -> Any:
    """Return the player of the environment. One that draws its tasks must draw the same when a run resumes."""
    random.seed(0)
    player = _load_player(settings)
    random.seed()
    return player


def _load_player(settings: Json) -> Any:
    """Return the player of the environment, in whichever of verifiers' two forms it is written."""
    try:
        version = importlib.metadata.version("verifiers")
    except importlib.metadata.PackageNotFoundError:
        raise Refusal(".python: verifiers is not installed there") from None
    if not version.startswith(("0.3.", "0.4.")):
        raise Refusal(f".python: it has verifiers {version}, and 0.3 or 0.4 is needed")
    # verifiers' own rule: `owner/my-env@1.0` is the module `my_env`.
    name = settings["id"].rpartition("/")[2].partition("@")[0].replace("-", "_").lower()
    spec = importlib.util.find_spec(name)
    if version.startswith("0.3.") and spec:
        module = importlib.import_module(name)
        if not hasattr(module, "load_environment"):
            raise Refusal(f".id: `{name}` has no `load_environment`. A task set needs verifiers 0.4, not {version}.")
        from nrl_classic import ClassicPlayer

        return ClassicPlayer(module, settings)
    if not (spec or importlib.util.find_spec(f"verifiers.v1.tasksets.{name}")):
        raise Refusal(
            f".id: `{name}` is not installed. List its package in `packages`, or give the path of its module."
        )
    if spec and spec.origin and _is_classic(Path(spec.origin)):
        raise Refusal(
            f".id: verifiers {version} no longer runs a `load_environment`. Add 'verifiers<0.4' to `packages`."
        )
    from nrl_tasksets import TasksetPlayer

    return TasksetPlayer(settings)


def _is_classic(file: Path) -> bool:
    source = file.read_bytes()
    return b"load_environment" in source and b"verifiers.v1" not in source


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format="verifiers: %(message)s")
    serve(load)

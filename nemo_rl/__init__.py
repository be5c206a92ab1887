"""Post-training for language models. The names in `__all__` are the whole Python interface."""

import gc
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_rl.batch import Batch
    from nemo_rl.config.load import load_config
    from nemo_rl.config.run import RunConfig
    from nemo_rl.data.task import Task
    from nemo_rl.environments.interface import Environment, Transition
    from nemo_rl.errors import Preempted, RunError, ServiceError, UserError
    from nemo_rl.models.export import export
    from nemo_rl.models.generation.builtin.engine import BuiltinEngine
    from nemo_rl.models.policy.dtensor.backend import DTensorBackend
    from nemo_rl.runtime.evaluate import evaluate
    from nemo_rl.runtime.lifecycle.result import RunResult
    from nemo_rl.runtime.train import train

# Or huggingface_hub asks the Hub about coding agents, from each worker. It reads this when it is first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = [
    "Batch",
    "BuiltinEngine",
    "DTensorBackend",
    "Environment",
    "Preempted",
    "RunConfig",
    "RunError",
    "RunResult",
    "ServiceError",
    "Task",
    "Transition",
    "UserError",
    "evaluate",
    "export",
    "load_config",
    "train",
]

_HOMES = {
    "Batch": "batch",
    "BuiltinEngine": "models.generation.builtin.engine",
    "DTensorBackend": "models.policy.dtensor.backend",
    "Environment": "environments.interface",
    "Preempted": "errors",
    "RunConfig": "config.run",
    "RunError": "errors",
    "RunResult": "runtime.lifecycle.result",
    "ServiceError": "errors",
    "Task": "data.task",
    "Transition": "environments.interface",
    "UserError": "errors",
    "evaluate": "runtime.evaluate",
    "export": "models.export",
    "load_config": "config.load",
    "train": "runtime.train",
}


def __getattr__(name: str) -> Any:
    # Importing on first use keeps torch out of the commands and workers that do not need it.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    was_collecting = gc.isenabled()
    gc.disable()  # or a fifth of the import goes into searching torch's and transformers' objects for garbage
    try:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    finally:
        if was_collecting:
            gc.enable()

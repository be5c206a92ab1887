"""Post-training for language models. The names in `__all__` are the whole Python interface."""

import gc
import os
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_rl.algorithms.advantages.estimator import Estimator
    from nemo_rl.algorithms.dpo import DPOLoss
    from nemo_rl.algorithms.kto import KTOLoss, with_mismatches
    from nemo_rl.algorithms.losses.pairs import PairLoss, Pairs, batch_of_pairs
    from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
    from nemo_rl.algorithms.losses.reference_free import CPOLoss, ORPOLoss, SimPOLoss
    from nemo_rl.algorithms.ppo import ValueLoss
    from nemo_rl.algorithms.rm import BradleyTerryLoss
    from nemo_rl.algorithms.sft import DistillationLoss, NegativeLogLikelihood
    from nemo_rl.batch import Batch, Sample
    from nemo_rl.cli import main
    from nemo_rl.config.load import load_config
    from nemo_rl.config.run import RunConfig
    from nemo_rl.data.task import Task
    from nemo_rl.environments.interface import Environment, Transition
    from nemo_rl.errors import Preempted, RunError, ServiceError, UserError
    from nemo_rl.models.export import export
    from nemo_rl.models.generation.builtin.engine import BuiltinEngine
    from nemo_rl.models.policy.dtensor.backend import DTensorBackend
    from nemo_rl.models.policy.interface import Loss
    from nemo_rl.models.policy.policy import Policy
    from nemo_rl.models.publishing.push import push_to_hub
    from nemo_rl.rollouts.episode import Episode, batch_from_episodes
    from nemo_rl.runtime.evaluate import evaluate
    from nemo_rl.runtime.evaluation.comparison import compare
    from nemo_rl.runtime.generate import generate
    from nemo_rl.runtime.lifecycle.result import RunResult
    from nemo_rl.runtime.rl.run import PPORun, RLRun
    from nemo_rl.runtime.run import Run
    from nemo_rl.runtime.supervised.run import SupervisedRun
    from nemo_rl.runtime.train import start, train

# Or huggingface_hub asks the Hub about coding agents, from each worker. It reads this when it is first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Or `datasets` and `evaluate` report each use of a loader, even on a local file.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
# In a notebook, tqdm says this as transformers imports it. Our own progress bar needs no widgets.
warnings.filterwarnings("ignore", "IProgress not found")

__all__ = [
    "Batch",
    "BradleyTerryLoss",
    "BuiltinEngine",
    "CPOLoss",
    "DPOLoss",
    "DTensorBackend",
    "DistillationLoss",
    "Environment",
    "Episode",
    "Estimator",
    "KTOLoss",
    "Loss",
    "NegativeLogLikelihood",
    "ORPOLoss",
    "PPORun",
    "PairLoss",
    "Pairs",
    "Policy",
    "PolicyGradientLoss",
    "Preempted",
    "RLRun",
    "Run",
    "RunConfig",
    "RunError",
    "RunResult",
    "Sample",
    "ServiceError",
    "SimPOLoss",
    "SupervisedRun",
    "Task",
    "Transition",
    "UserError",
    "ValueLoss",
    "batch_from_episodes",
    "batch_of_pairs",
    "compare",
    "evaluate",
    "export",
    "generate",
    "load_config",
    "main",
    "push_to_hub",
    "start",
    "train",
    "with_mismatches",
]

_HOMES = {
    "Batch": "batch",
    "BradleyTerryLoss": "algorithms.rm",
    "BuiltinEngine": "models.generation.builtin.engine",
    "DPOLoss": "algorithms.dpo",
    "DTensorBackend": "models.policy.dtensor.backend",
    "DistillationLoss": "algorithms.sft",
    "Environment": "environments.interface",
    "Episode": "rollouts.episode",
    "Estimator": "algorithms.advantages.estimator",
    "KTOLoss": "algorithms.kto",
    "Loss": "models.policy.interface",
    "NegativeLogLikelihood": "algorithms.sft",
    "ORPOLoss": "algorithms.losses.reference_free",
    "PPORun": "runtime.rl.run",
    "PairLoss": "algorithms.losses.pairs",
    "Pairs": "algorithms.losses.pairs",
    "Policy": "models.policy.policy",
    "PolicyGradientLoss": "algorithms.losses.policy_gradient",
    "Preempted": "errors",
    "RLRun": "runtime.rl.run",
    "Run": "runtime.run",
    "RunConfig": "config.run",
    "RunError": "errors",
    "RunResult": "runtime.lifecycle.result",
    "Sample": "batch",
    "ServiceError": "errors",
    "SimPOLoss": "algorithms.losses.reference_free",
    "CPOLoss": "algorithms.losses.reference_free",
    "SupervisedRun": "runtime.supervised.run",
    "Task": "data.task",
    "Transition": "environments.interface",
    "UserError": "errors",
    "ValueLoss": "algorithms.ppo",
    "batch_from_episodes": "rollouts.episode",
    "batch_of_pairs": "algorithms.losses.pairs",
    "compare": "runtime.evaluation.comparison",
    "evaluate": "runtime.evaluate",
    "export": "models.export",
    "generate": "runtime.generate",
    "load_config": "config.load",
    "main": "cli",
    "push_to_hub": "models.publishing.push",
    "start": "runtime.train",
    "train": "runtime.train",
    "with_mismatches": "algorithms.kto",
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

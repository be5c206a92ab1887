"""The inputs that a config names, and which of them are paths that every node of a cluster must see."""

import glob
import os
from pathlib import Path

from huggingface_hub import constants

from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.policy import is_jinja
from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.node_check import CHECKPOINTS
from nemo_rl.models.hub import cache_folder
from nemo_rl.remote import is_url


def shared_paths(config: RunConfig, resumed: Checkpoint | None = None) -> dict[str, Path]:
    """By their keys. A name that is no path here, such as a URL or a Hub id, is none on the other nodes either."""
    models = model_names(config)
    texts = {f"policy.{name}": getattr(config.policy, name) for name in ("tokenizer_name", "chat_template")}
    texts = {key: name for key, name in texts.items() if name and not is_jinja(name)}
    found = {key: _find(name) for key, name in (models | texts | data_names(config) | _code(config)).items() if name}
    if constants.HF_HUB_OFFLINE:  # then no node can fetch what its cache lacks
        found |= {key: _find(str(cache_folder(name))) for key, name in models.items() if not found[key]}
    paths = {key: path for key, path in found.items() if path}
    paths |= {"the checkpoint to resume from": resumed.folder.absolute()} if resumed else {}
    return paths if config.algorithm == "eval" else paths | {CHECKPOINTS: config.save_dir.absolute()}


def model_names(config: RunConfig) -> dict[str, str]:
    """Those whose weights the run reads."""
    own = config.algorithm
    names = {
        "policy.model_name": config.policy.model_name,
        "ppo.critic.model_name": config.ppo.critic.model_name if own == "ppo" else None,
        "distill.teacher.model_name": config.distill.teacher.model_name if own == "distill" else None,
        f"{own}.env.reward": config.env.reward_model if config.samples else None,
    }
    return {key: name for key, name in names.items() if name}


def data_names(config: RunConfig) -> dict[str, str]:
    if config.algorithm == "eval" and config.eval.dataset_name:
        return _each("eval.dataset_name", config.eval.dataset_name)
    data = config.data
    return _each("data.dataset_name", data.dataset_name) | _each("data.val_dataset_name", data.val_dataset_name)


def _code(config: RunConfig) -> dict[str, str]:
    own = config.algorithm
    references = _each("plugins", config.plugins) | {
        "data.dataset_class": config.data.dataset_class,
        "data.sampler": config.data.sampler,
        "policy.backend": config.policy.backend,
    }
    if config.samples:
        parts = config.env.parts
        references |= {f"{own}.env.reward{'s.' * bool(name)}{name}": part.reward for name, part in parts.items()}
        references["generation.backend"] = config.generation.backend
    if isinstance(config.training, RLConfig):
        references[f"{own}.loss.name"] = config.rl.loss.name
    files = {key: name if name.endswith(".py") else name.rpartition(":")[0] for key, name in references.items() if name}
    return {key: file for key, file in files.items() if file.endswith(".py")}


def _each(key: str, names: str | list[str] | None) -> dict[str, str]:
    if isinstance(names, list):
        return {f"{key}[{index}]": name for index, name in enumerate(names)}
    return {key: names} if names else {}


def _find(name: str) -> Path | None:
    """A glob stands for its last match."""
    if is_url(name):
        return None
    name = os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    matches = [name] if Path(name).exists() else glob.glob(name, recursive=True)  # noqa: PTH207 (it may be absolute)
    return Path(max(matches)).absolute() if matches else None

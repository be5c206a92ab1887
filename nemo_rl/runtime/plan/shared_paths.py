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
    """Return the paths that every node must see, by their config keys.

    A name that is not a path on this machine, such as a URL or a Hub id, is left out.
    """
    models = model_names(config)
    names = models | _adapter_folders(config) | _tokenizer_names(config) | data_names(config) | _code_files(config)
    found = {key: _find_path(name) for key, name in names.items() if name}
    if constants.HF_HUB_OFFLINE:  # no node can download a Hub model, so each must see it in the cache
        for key, name in models.items():
            if not found[key]:
                found[key] = _find_path(str(cache_folder(name)))
    paths = {key: path for key, path in found.items() if path}
    if resumed:
        paths["the checkpoint to resume from"] = resumed.folder.absolute()
    if config.algorithm != "eval":
        paths[CHECKPOINTS] = config.save_dir.absolute()
    return paths


def _adapter_folders(config: RunConfig) -> dict[str, str]:
    """Return the folders of the adapters that the run trains further, by their config keys."""
    sections = {} if config.algorithm == "eval" else {"policy": config.policy.lora}
    if config.algorithm == "ppo":
        sections["ppo.critic"] = config.ppo.critic.lora
    return {f"{section}.lora.init_from": lora.init_from for section, lora in sections.items() if lora.init_from}


def model_names(config: RunConfig) -> dict[str, str]:
    """Return the names of the models whose weights the run reads, by their config keys."""
    names: dict[str, str | None] = {"policy.model_name": config.policy.model_name}
    if config.algorithm == "ppo":
        names["ppo.critic.model_name"] = config.ppo.critic.model_name
    if config.teacher:
        names[f"{config.algorithm}.teacher.model_name"] = config.teacher.model_name
    if config.generates:
        names[f"{config.algorithm}.env.reward"] = config.env.reward_model
    return {key: name for key, name in names.items() if name}


def data_names(config: RunConfig) -> dict[str, str]:
    """Return the names of the data sets that the run reads, by their config keys."""
    if config.algorithm == "eval" and (config.eval.dataset_name or not config.eval_parts.rows):
        return _by_key("eval.dataset_name", config.eval.dataset_name)
    training = _by_key("data.dataset_name", config.data.dataset_name)
    validation = _by_key("data.val_dataset_name", config.data.val_dataset_name)
    return training | validation


def _tokenizer_names(config: RunConfig) -> dict[str, str]:
    """Return the names of the tokenizer and the chat template. A template that is written inline has none."""
    names = {"policy.tokenizer_name": config.policy.tokenizer_name, "policy.chat_template": config.policy.chat_template}
    return {key: name for key, name in names.items() if name and not is_jinja(name)}


def _code_files(config: RunConfig) -> dict[str, str]:
    """Return the user's Python files that the config names, by their config keys."""
    section = config.algorithm
    references = _by_key("plugins", config.plugins) | {
        "data.dataset_class": config.data.dataset_class,
        "data.sampler": config.data.sampler,
        "policy.backend": config.policy.backend,
    }
    if config.generates:
        for name, part in config.env.parts.items():
            key = f"{section}.env.rewards.{name}" if name else f"{section}.env.reward"
            references[key] = part.reward
        references["generation.backend"] = config.generation.backend
    if isinstance(config.training, RLConfig):
        references[f"{section}.loss.name"] = config.rl.loss.name
    files = {key: name if name.endswith(".py") else name.rpartition(":")[0] for key, name in references.items() if name}
    return {key: file for key, file in files.items() if file.endswith(".py")}


def _by_key(key: str, names: str | list[str] | None) -> dict[str, str]:
    """Map `key` to a single name, or `key[0]`, `key[1]` and so on to the names of a list."""
    if isinstance(names, list):
        return {f"{key}[{index}]": name for index, name in enumerate(names)}
    return {key: names} if names else {}


def _find_path(name: str) -> Path | None:
    """Return the absolute path that a name stands for, if it exists. A glob stands for its last match."""
    if is_url(name):
        return None
    name = os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    matches = [name] if Path(name).exists() else glob.glob(name, recursive=True)  # noqa: PTH207 (it may be absolute)
    return Path(max(matches)).absolute() if matches else None

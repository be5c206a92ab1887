"""Fitting a translated recipe to its model's family, where that takes no download."""

import json
import re
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from nemo_rl.compat.translation import Translation, Verdict
from nemo_rl.config.files import read_text
from nemo_rl.config.parallel import CHANGES_THE_RESULT, DTensorConfig, MegatronConfig

_ROLES = ("policy", "ppo.critic")
_DENSE_HUB_ID = re.compile(
    r"(?=.*(llama|qwen|gemma|mistral-nemo|smollm))(?!.*(a\d+b|moe|next|llama-?4))\w[\w.-]*/[\w.-]+", re.IGNORECASE
)
_WITH_A_MOVING_BIAS = re.compile(
    r"(?!.*(llama|qwen)).*(deepseek-?(v3|r1)|moonlight|kimi-k2|nemotron.*a\d+b)", re.IGNORECASE
)


def check_family(translation: Translation) -> str | None:
    """Refuse a model that cannot be trained, and put DTensor in Megatron's place where that cannot train it.

    Returns:
        A sentence on the model for the report, if its config is on this machine.
    """
    name = translation.values.get("policy.model_name")
    folder = local_folder(name) if isinstance(name, str) else None
    if folder is None:
        return None

    from nemo_rl.models.families import family_of  # only now, because these import torch
    from nemo_rl.models.huggingface import load_model_config
    from nemo_rl.models.policy.megatron.architecture import is_on_megatron

    config = load_model_config(str(folder))
    family = family_of(config).name
    key_heads = getattr(config.get_text_config(), "num_key_value_heads", None)
    for role in _ROLES:
        is_this_model = role == "policy" or not translation.values.get(f"{role}.model_name")
        if not (is_this_model and translation.values.get(f"{role}.megatron_cfg.enabled")):
            continue
        tensor_size = translation.values.get(f"{role}.megatron_cfg.tensor_model_parallel_size")
        if not is_on_megatron(config):
            _move_to_dtensor(translation, role, f"Megatron does not train {family} models here")
        elif key_heads and isinstance(tensor_size, int) and tensor_size > key_heads:
            reason = f"Megatron does not split {key_heads} key-value heads among {tensor_size} workers here"
            _move_to_dtensor(translation, role, reason)
    return f"The model is of the family {family}."


def is_known_to_be_dense(name: str) -> bool:
    """Return whether a model has no experts, by its config if that is here, or else by its Hub id."""
    if folder := local_folder(name):
        return not re.search(r'experts": *[1-9]', read_text(folder / "config.json"))
    return bool(_DENSE_HUB_ID.fullmatch(name))  # a path may be called anything


def is_known_to_have_a_moving_bias(name: str) -> bool:
    """Return whether Megatron moves the bias of a model's routers by default, by its config or else by its name."""
    if folder := local_folder(name):
        family = re.search(r'"model_type": *"(deepseek_v3|kimi_k2|nemotron_h)', read_text(folder / "config.json"))
        return bool(family) and not is_known_to_be_dense(name)
    return bool(_WITH_A_MOVING_BIAS.match(Path(name).name))


def local_folder(name: str) -> Path | None:
    """Return the folder on this machine, its own or in the Hub's cache, from which alone a model's config loads."""
    folder = Path(name).expanduser()
    if not (folder / "config.json").is_file():
        repository, _, revision = name.partition("@")
        try:
            cached = try_to_load_from_cache(repository, "config.json", revision=revision or None)
        except HFValidationError:  # a path on another machine
            return None
        if not isinstance(cached, str):
            return None
        folder = Path(cached).parent
    is_an_adapter = (folder / "adapter_config.json").exists()  # whose base may be on the Hub
    return None if is_an_adapter or _needs_own_code(folder) else folder.absolute()


def _needs_own_code(folder: Path) -> bool:
    from transformers import CONFIG_MAPPING

    try:
        settings = json.loads((folder / "config.json").read_bytes())
        return "auto_map" in settings and settings.get("model_type") not in CONFIG_MAPPING
    except (AttributeError, OSError, TypeError, ValueError):  # loading it will say what is wrong
        return False


def _move_to_dtensor(translation: Translation, role: str, reason: str) -> None:
    """Replace a role's Megatron options by the same parallel sizes on the DTensor backend."""
    section = f"{role}.megatron_cfg"
    note = f"{reason}, so DTensor does, with the same parallel sizes"
    translation.verdicts[translation.sources[f"{section}.enabled"][0]] = Verdict("replaced", note)
    new_names = dict(zip(MegatronConfig.size_keys, DTensorConfig.size_keys, strict=True))
    translation.values.pop(f"{role}.dtensor_cfg.enabled", None)
    for key in [key for key in translation.values if key.startswith(f"{section}.")]:
        value = translation.values.pop(key)
        name = key.rpartition(".")[2]
        source = translation.sources[key][0]
        if name in new_names:
            new_key = f"{role}.dtensor_cfg.{new_names[name]}"
            translation.values[new_key] = value
            translation.sources[new_key] = translation.sources[key]
            verdict = translation.verdicts[source]
            targets = tuple(new_key if target == key else target for target in verdict.targets)
            translation.verdicts[source] = verdict._replace(targets=targets)
        elif name in CHANGES_THE_RESULT and value:
            translation.verdicts[source] = Verdict("unsupported", f"{reason}, and only Megatron has this")
        elif name != "enabled":
            translation.verdicts[source] = Verdict("without effect", "the backend is not Megatron")

"""Checking a translated recipe against its model's family, where that takes no download."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from nemo_rl.compat.translation import Translation, Verdict
from nemo_rl.config.parallel import DTensorConfig, MegatronConfig

_MEGATRON = "policy.megatron_cfg"


def check_family(translation: Translation) -> str:
    """Refuse a model that cannot be trained, and mark a backend that lacks its family as unsupported.

    Returns:
        A sentence on the model for the report.
    """
    name = translation.values.get("policy.model_name")
    folder = _folder_with_config(name) if isinstance(name, str) else None
    if folder is None:
        return "The model's config is not on this machine, so its family was not checked. `nemo-rl plan` checks it."

    from nemo_rl.models.families import family_of  # only now, because these import torch
    from nemo_rl.models.huggingface import load_model_config
    from nemo_rl.models.policy.megatron.architecture import is_on_megatron

    config = load_model_config(str(folder))
    family = family_of(config).name
    if translation.values.get(f"{_MEGATRON}.enabled") and not is_on_megatron(config):
        reason = f"Megatron does not train {family} models here. Without it, the DTensor backend gives the same result"
        translation.verdicts[translation.sources[f"{_MEGATRON}.enabled"][0]] = Verdict("unsupported", reason)
        _move_to_dtensor(translation)
    return f"The model is of the family {family}."


def _folder_with_config(name: str) -> Path | None:
    """Return the model's own folder, or its folder in the Hub's cache."""
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        return folder
    try:
        cached = try_to_load_from_cache(name, "config.json")
    except HFValidationError:  # a path on another machine
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _move_to_dtensor(translation: Translation) -> None:
    """Replace Megatron's options by the same parallel sizes on the DTensor backend."""
    new_names = dict(zip(MegatronConfig.size_keys, DTensorConfig.size_keys, strict=False))
    translation.values.pop("policy.dtensor_cfg.enabled", None)
    for key in [key for key in translation.values if key.startswith(f"{_MEGATRON}.")]:
        value = translation.values.pop(key)
        if new_name := new_names.get(key.removeprefix(f"{_MEGATRON}.")):
            translation.values[f"policy.dtensor_cfg.{new_name}"] = value
            translation.sources[f"policy.dtensor_cfg.{new_name}"] = translation.sources[key]

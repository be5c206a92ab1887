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
# What the names of published models tell. Those of Llama and Qwen models may hold another's, as a distilled one's does.
_WITHOUT_A_ROUTER_BIAS = re.compile(r"llama|qwen|gemma|gpt-oss|mistral-nemo|smollm|mimo-7b", re.IGNORECASE)
_TYPES_WITH_A_ROUTER_BIAS = {
    "deepseek_v3": r"deepseek-?(v3|r1)|moonlight",
    "deepseek_v4": r"deepseek-?v4",
    "kimi_k25": r"kimi-k2\.[5-9]",
    "kimi_k2": r"kimi-k2",
    "glm4_moe_lite": r"glm-4\.7-flash",
    "glm4_moe": r"glm-4\.[5-7]",
    "glm_moe_dsa": r"glm-5",
    "minimax_m2": r"minimax-m2",
    "nemotron_h": r"nemotron.*a\d+b",
}
_WITH_DRAFT_HEADS = re.compile(
    r"(?!.*(distill|r1.*qwen)).*(deepseek-?(v3|v4|r1)|glm-4\.[5-7]|qwen3\.[56]|mimo|nemotron-3(\.5|-super|-ultra))",
    re.IGNORECASE,
)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def check_family(translation: Translation) -> str | None:
    """Refuse a model that cannot be trained, and put DTensor in Megatron's place where that cannot train it.

    The rate for the routers' biases is narrowed down to the model too.

    Returns:
        A sentence on the model for the report, if its config is on this machine.
    """
    for role in _ROLES:
        _fit_router_bias(translation, role)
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


def has_a_router_bias(name: str) -> bool | None:
    """Return whether a model's routers have a bias, by its config or else by its Hub id, or None if neither tells."""
    if folder := local_folder(name):
        from nemo_rl.models.experts.balancing import router_biases  # only now, because these import torch
        from nemo_rl.models.huggingface import load_model_config, skeleton

        return not is_known_to_be_dense(name) and bool(router_biases(skeleton(load_model_config(str(folder)))))
    if not _HUB_ID.fullmatch(name):  # a path may be called anything
        return None
    if _WITHOUT_A_ROUTER_BIAS.search(name):
        return False
    return True if _type_by_name(name) else None


def is_known_to_have_draft_heads(name: str) -> bool:
    """Return whether Megatron-Bridge builds multi-token-prediction layers for a model, by its config or its name."""
    if folder := local_folder(name):
        config = read_text(folder / "config.json")
        has_layers = re.search(r'"(num_nextn_predict_layers|mtp_num_hidden_layers)": *[1-9]', config)
        return bool(has_layers) and '"glm_moe_dsa"' not in config
    return bool(_WITH_DRAFT_HEADS.match(Path(name).name))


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


def _type_by_name(name: str) -> str | None:
    """Return the `model_type` that a model's name suggests, if that is one with a router bias."""
    own_name = Path(name).name
    if _WITHOUT_A_ROUTER_BIAS.search(own_name):
        return None
    types = _TYPES_WITH_A_ROUTER_BIAS.items()
    return next((model_type for model_type, pattern in types if re.search(pattern, own_name, re.IGNORECASE)), None)


def _fit_router_bias(translation: Translation, role: str) -> None:
    """Narrow a role's `router_bias_update_rate` down to what is known of its model, and refuse it under LoRA.

    For a model that is not known it stays as it is, and the run's plan does the same once it has the model.
    """
    values = translation.values
    key = f"{role}.router_bias_update_rate"
    name = values.get(f"{role}.model_name") or values.get("policy.model_name")
    if not (values.get(key) and isinstance(name, str)):
        return
    has_a_bias = has_a_router_bias(name)
    folder = local_folder(name)
    model_type = _type_by_name(name)
    if folder and has_a_bias:
        model_type = json.loads(read_text(folder / "config.json"))["model_type"]
    rate = values[key]
    if isinstance(rate, dict):
        rate = rate.get(model_type, rate.get("default", 0.0))

    if has_a_bias is False:
        verdict = Verdict("without effect", "the model has no router with a bias")
    elif has_a_bias and not rate:
        verdict = Verdict("without effect", f"the routers' bias of a {model_type} model does not move there either")
    elif model_type and rate and values.get(f"{role}.lora.rank"):
        verdict = Verdict("unsupported", "the bias of this model's routers moves there, and here LoRA cannot change it")
    else:
        if has_a_bias:
            values[key] = rate
        return
    del values[key]
    translation.verdicts[translation.sources[key][0]] = verdict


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

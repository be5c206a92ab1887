"""The policy and the teacher: their weights, precision, template and adapter."""

import math
import re
from pathlib import Path
from typing import Any

from nemo_rl.compat.model_family import is_known_to_be_dense, local_folder
from nemo_rl.compat.recipe import NoEffect, Replaced, Unsupported, View
from nemo_rl.compat.rules import (
    Values,
    layers,
    listed,
    model_setting,
    precision,
)
from nemo_rl.compat.trl import launcher


def model(name: str, view: View) -> str:
    return _at_revision(name, view["model_revision"])


def _at_revision(name: str, revision: Any) -> str:
    return name if revision in (None, "main") else f"{name}@{revision}"


def teacher(name: str, view: View) -> Values:
    # GKD's script gives both models one revision.
    revision = view["model_revision" if view["trainer"] == "gkd" else "teacher_model_revision"]
    values = {"ALGO.teacher.model_name": _at_revision(name, revision)}
    if view.recipe.release:
        raise Unsupported("before 1.20 this trainer had other defaults, or averaged its loss otherwise", instead=values)
    return values


def compute_precision(bf16: bool | None, view: View) -> str:
    """Return the type that TRL computes in: that of its autocast, or else that of the weights."""
    if view["fp16"]:
        return "fp16"
    if bf16 is not False:
        return "bf16"
    mixed = launcher.setting("mixed_precision", view)
    return str(mixed) if mixed in ("bf16", "fp16") else precision(view["dtype"] or "float32", view)


def stored_precision(dtype: str, view: View) -> Values:
    if dtype != "float32" and not view["use_peft"]:
        raise Replaced("trained weights keep the precision of fp32, so small updates are not rounded away")
    return {}


def attention(name: str, view: View) -> Values:
    raise NoEffect("the attention kernel is chosen here")


def model_option(value: Any, view: View) -> Values:
    """Translate an argument of `from_pretrained`. One that it does not take itself changes the model's config."""
    name = view.key.removeprefix("model_init_kwargs.")
    if name in ("device_map", "low_cpu_mem_usage", "cache_dir", "token", "local_files_only", "use_kernels"):
        raise NoEffect("it sets how the weights are loaded")
    if name.startswith(("quantization_config", "subfolder", "variant", "gguf_file")):
        raise Unsupported("a model is its folder's weights, or with load_in_4bit their NF4 codes")
    return model_setting(value, view)


def router_loss(weight: float | None, view: View) -> Values:
    """Judge a router's auxiliary loss, which TRL adds to a mixture of experts unless it is told not to."""
    if weight == 0:
        raise NoEffect("its value asks for nothing")
    if view.has(view.key):
        raise Unsupported("the router's auxiliary loss is off")
    name = str(view["model_name_or_path"])
    if is_known_to_be_dense(name):
        raise NoEffect("the model has no experts")
    if folder := local_folder(name):
        if _adds_a_router_loss(folder, view):
            raise Unsupported("TRL adds this model's auxiliary router loss by default, and here it is off")
    elif _adds_router_losses_by_default(view):
        raise Unsupported(
            "if the model has experts, TRL adds an auxiliary router loss, and here it is off. Its config is not on "
            "this machine, so give router_aux_loss_coef=0 if it has none"
        )
    raise NoEffect("TRL adds no such loss to this model")


def _adds_router_losses_by_default(view: View) -> bool:
    first_version = {"sft": [1, 7], "grpo": [1, 7], "rloo": [1, 7], "dpo": [1, 8], "kto": [1, 8]}.get(view["trainer"])
    version = [int(part) for part in re.findall(r"\d+", view.recipe.version or view.recipe.release or "")[:2]]
    return first_version is not None and (not version or version >= first_version)


def _adds_a_router_loss(folder: Path, view: View) -> bool:
    """Return whether TRL adds the loss to the model in a folder. Its config.json may leave the weight out."""
    from nemo_rl.models.huggingface import load_model_config  # only now, because it imports torch

    config = load_model_config(str(folder)).get_text_config()
    has_a_weight = bool(getattr(config, "router_aux_loss_coef", 0))
    if not _adds_router_losses_by_default(view):  # then the model's own config must ask for it
        return has_a_weight and bool(getattr(config, "output_router_logits", False))
    # Older releases have a weight of their own.
    return hasattr(config, "output_router_logits") and (has_a_weight or view.recipe.release is not None)


def chat_template(name: str, view: View) -> str:
    is_a_file = name.endswith((".jinja", ".j2"))
    return str(view.find(name) or name) if is_a_file else name


def end_token(token: str, view: View) -> Values:
    if not (token in (view["chat_template"] or "") or view["chat_template_path"] or view["assistant_only_loss"]):
        raise Unsupported("plain text ends with the tokenizer's own end token; if the rows are chats, nothing is lost")
    raise NoEffect("a turn ends with its template's end token")


def lora_alpha(alpha: float, view: View) -> float:
    return alpha * math.sqrt(view["lora_r"]) if view["use_rslora"] else alpha


def lora_dropout(share: float, view: View) -> float:
    return 0.0 if view["disable_dropout"] else share


def lora_layers(names: str | list[str] | None, view: View) -> Any:
    if names is None:
        return ["q_proj", "v_proj"]
    return "all-linear" if names == ["all-linear"] else layers(names, view)


def saved_layers(names: str | list[str], view: View) -> Values:
    if listed(names, view) != ["score"] or view["trainer"] != "reward":
        raise Unsupported("beside the adapter, only the embeddings of new tokens are trained")
    return {}

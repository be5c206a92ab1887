"""The rules for the settings of an expert router, which NeMo RL's recipes have whatever their model is."""

import re

from nemo_rl.compat.model_family import is_known_to_be_dense, local_folder
from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values, routers
from nemo_rl.config.files import read_text

# What a published model's name tells, for a model whose config is not on this machine.
_WITHOUT_ROUTER_BIAS = re.compile(r"llama|qwen|gemma|gpt-oss|mistral-nemo|smollm", re.IGNORECASE)


def frozen_routers(are_frozen: bool, view: View) -> list[str]:
    _require_experts(view)
    return routers(are_frozen, view)


def replay(is_on: bool, view: View) -> bool:
    _require_experts(view)
    return is_on


def balancing(kind: str, view: View) -> Values:
    """Translate the router's auxiliary loss, whose weight NeMo RL takes from the model unless the recipe has one."""
    _require_experts(view)
    if not view.has(".moe_aux_loss_coeff"):
        raise Unsupported("its weight comes from the model there. Give that as megatron_cfg.moe_aux_loss_coeff")
    settings = "ROLE.megatron_cfg.transformer_config_kwargs"
    weight = view[".moe_aux_loss_coeff"]
    return (
        {f"{settings}.moe_router_load_balancing_type": kind, f"{settings}.moe_aux_loss_coeff": weight} if weight else {}
    )


def router_bias(rate: float, view: View) -> Values:
    """Judge the rate at which Megatron moves a router's bias to even out the experts' loads."""
    if not rate:
        raise NoEffect("its value asks for nothing")
    _require_experts(view)
    config = _config_text(view)
    may_have_one = "n_routed_experts" in config if config else not _WITHOUT_ROUTER_BIAS.search(_published_name(view))
    if may_have_one:
        raise Unsupported("training never changes a router's bias here")
    raise NoEffect("the model's routers have no bias")


def _require_experts(view: View) -> None:
    """Raise `NoEffect` if the model is known to have no experts."""
    is_split = (view[f"{_role(view)}.megatron_cfg.expert_model_parallel_size"] or 1) > 1
    if not is_split and is_known_to_be_dense(_model_name(view)):
        raise NoEffect("the model has no experts")


def _config_text(view: View) -> str | None:
    folder = local_folder(_model_name(view))
    return read_text(folder / "config.json") if folder else None


def _published_name(view: View) -> str:
    """Return the model's Hub id, or nothing for a path, which may be called anything."""
    name = _model_name(view)
    return name if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) else ""


def _model_name(view: View) -> str:
    return str(view[f"{_role(view)}.model_name"])


def _role(view: View) -> str:
    """Return `policy` or `value`, whichever the key belongs to."""
    return view.key.partition(".")[0]

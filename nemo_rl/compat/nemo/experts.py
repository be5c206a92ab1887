"""The rules for the settings of expert routers and draft heads, which NeMo RL's recipes have for any model."""

from nemo_rl.compat.model_family import is_known_to_be_dense, is_known_to_have_draft_heads
from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values, refuse_or_replace_drafts, routers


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


def trainer_of(view: View) -> str | None:
    """Return the backend that trains the row's role, if that is Megatron or NeMo Automodel's own model."""
    role = _role(view)
    if view.algorithm == "eval":
        return None
    if view[f"{role}.megatron_cfg.enabled"]:
        return "megatron"
    uses_automodel = view[f"{role}.dtensor_cfg._v2"] and not view[f"{role}.dtensor_cfg.automodel_kwargs.force_hf"]
    return "automodel" if uses_automodel and role == "policy" else None


def extra_heads(count: int | str, view: View) -> Values:
    """Judge multi-token prediction. A recipe that does not count its heads gets those of the model."""
    if not (count if view.has(view.key) else is_known_to_have_draft_heads(_model_name(view))):
        raise NoEffect("there are no such heads")
    refuse_or_replace_drafts(bool(view[".mtp_loss_scaling_factor"]), view[".mtp_detach_heads"], "mtp_detach_heads")


def _require_experts(view: View) -> None:
    """Raise `NoEffect` if the model is known to have no experts."""
    is_split = (view[f"{_role(view)}.megatron_cfg.expert_model_parallel_size"] or 1) > 1
    if not is_split and is_known_to_be_dense(_model_name(view)):
        raise NoEffect("the model has no experts")


def _model_name(view: View) -> str:
    return str(view[f"{_role(view)}.model_name"])


def _role(view: View) -> str:
    """Return `policy` or `value`, whichever the key belongs to."""
    return view.key.partition(".")[0]

"""The optimizer, its schedule, and the terms that Megatron adds to the loss."""

import math

from nemo_rl.compat.recipe import NoEffect, View
from nemo_rl.compat.rules import Values, gradient_clip
from nemo_rl.compat.verl.rules.batches import batches_per_sync
from nemo_rl.compat.verl.rules.programs import training_engine


def beta_pair(pair: list[float], view: View) -> list[float]:
    if training_engine(view) == "megatron":
        raise NoEffect("in verl too: Megatron gets only override_optimizer_config.adam_beta1 and adam_beta2")
    return pair


def betas(value: float, view: View) -> list[float]:
    first = view[view.key[:-1] + "1"]
    second = view[view.key[:-1] + "2"]
    return [0.9 if first is None else first, 0.999 if second is None else second]


def muon_scale(factor: float, view: View) -> float:
    """Translate the factor on Muon's update, which verl can derive from AdamW's beta1."""
    if not view[".muon_match_adamw_update_rms"]:
        return factor
    beta1 = (view[".betas"] or [0.9])[0]
    return math.sqrt((1 - beta1) / (1 + beta1))


def share_of_the_rate(rate: float, view: View) -> float:
    """Translate an absolute learning rate into a share of the peak rate."""
    usual = 1e-3 if view.algorithm == "sft" else {"policy": 1e-6, "critic": 1e-5}[view.row.role]
    return rate / (view[".lr"] or usual)


def actor_clip(norm: float, view: View) -> Values:
    if view.has(".optim.clip_grad") and view[".optim.clip_grad"] != 1:
        raise NoEffect("optim.clip_grad takes its place")
    return gradient_clip(norm, view)


def scheduler_steps(count: int, view: View) -> int:
    """Translate a length in verl's schedule, which advances with each batch, into steps."""
    return math.ceil(count / batches_per_sync(view))


def warmup_steps(count: int, view: View) -> int:
    if training_engine(view) == "veomni":
        raise NoEffect("VeOmni reads only lr_warmup_steps_ratio")
    return scheduler_steps(count, view)


def router_loss(coeff: float, view: View) -> float:
    """Translate the weight of a router's auxiliary loss, which verl leaves off unless the recipe names its kind."""
    if view[".moe_router_load_balancing_type"] in (None, "none"):
        raise NoEffect("in verl too, as it sets moe_router_load_balancing_type to none")
    return coeff

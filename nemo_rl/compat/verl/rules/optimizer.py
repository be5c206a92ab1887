"""The optimizer, its schedule, and the terms that Megatron adds to the loss."""

import math

from nemo_rl.compat.recipe import NoEffect, View
from nemo_rl.compat.rules import Values, gradient_clip
from nemo_rl.compat.verl.rules.batches import batches_per_sync
from nemo_rl.compat.verl.rules.programs import training_engine, version_numbers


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


def warmup_ratio(share: float, view: View) -> Values:
    if training_engine(view) != "veomni" and (view[".lr_warmup_steps"] or 0) > 0:
        raise NoEffect("lr_warmup_steps takes its place")
    return {"UPDATE.warmup_ratio": share, "UPDATE.warmup_rounds_down": share > 0}


def first_step(is_zero: bool, view: View) -> bool:
    """Translate the number that the schedule gives the first step, which is 0 or 1."""
    if is_zero:
        raise NoEffect("it is what every warm-up is imported with")
    if not _is_fsdps_cosine(view):
        raise NoEffect("in verl too: only the cosine schedule on FSDP reads it")
    return False


def lowest_rate(share: float, view: View) -> Values:
    """Translate the rate at which the cosine ends. In verl 0.4 and 0.5, its warm-up also began there."""
    values = {"UPDATE.min_lr_ratio": share}
    if version_numbers(view)[:2] in ([0, 4], [0, 5]) and _is_fsdps_cosine(view):
        values["UPDATE.warmup_start_ratio"] = share
    return values


def _is_fsdps_cosine(view: View) -> bool:
    is_fsdp = training_engine(view) not in ("megatron", "veomni", "automodel")
    return is_fsdp and (view[".warmup_style"] or view[".lr_scheduler_type"]) == "cosine"


def router_loss(coeff: float, view: View) -> float:
    """Translate the weight of a router's auxiliary loss, which verl leaves off unless the recipe names its kind."""
    if view[".moe_router_load_balancing_type"] in (None, "none"):
        raise NoEffect("in verl too, as it sets moe_router_load_balancing_type to none")
    return coeff

"""The optimizer and its schedule."""

from nemo_rl.compat.recipe import NoEffect, View
from nemo_rl.compat.rules import Values
from nemo_rl.compat.trl.rules.batches import steps


def share_of_the_rate(rate: float, view: View) -> float:
    return float(rate / view["learning_rate"])


def warmup(updates: float, view: View) -> Values:
    if view["lr_scheduler_type"] == "constant":
        raise NoEffect("lr_scheduler_type is constant")
    if updates >= 1:
        return {"ALGO.warmup_steps": steps(int(updates), view)}
    return {"ALGO.warmup_ratio": updates or view["warmup_ratio"] or 0.0}


def weight_decay(rate: float, view: View) -> Values:
    """Translate the weight decay, which transformers never applies to norms and biases."""
    if not rate:
        return {"ALGO.weight_decay": rate}
    return {"ALGO.weight_decay": rate, "ALGO.decay_norms_and_biases": False}


def betas(first: float, view: View) -> list[float]:
    return [first, view["adam_beta2"]]

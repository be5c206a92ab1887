"""verl's rollout correction: importance weights and rejection sampling.

verl has its keys in two places. Those under `algorithm` act once for each step, unless `bypass_mode` is on. Those under
the actor's `policy_loss` act in each update, and only in the loss `bypass_mode`.
"""

import re

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values
from nemo_rl.compat.verl.rules.batches import WITHIN_GROUPS
from nemo_rl.compat.verl.rules.programs import ACTOR, is_v1

_RATIOS = {"token_k1": "token_ratio", "seq_sum_k1": "sequence_ratio", "seq_mean_k1": "geometric_ratio"}
_DIVERGENCE = re.compile(r"(?:seq_(?=sum|mean|max))?((?:token|sum|mean|max)_k[23])")


def _numerator(view: View) -> str:
    """Return which policy the row's section compares with the sampler, or raise `NoEffect` if verl does not read it."""
    if view.prefix.startswith(ACTOR):
        if view[f"{ACTOR}.policy_loss.loss_mode"] != "bypass_mode":
            raise NoEffect("policy_loss.loss_mode is not bypass_mode")
        return "current"
    if view["algorithm.rollout_correction.bypass_mode"]:
        raise NoEffect(
            "in verl too: with bypass_mode it counts only under policy_loss.rollout_correction, "
            "beside policy_loss.loss_mode=bypass_mode"
        )
    return "old"


def importance_weights(level: str, view: View) -> Values:
    numerator = _numerator(view)
    if numerator == "current" and view[".loss_type"] != "reinforce":
        raise NoEffect("the ratio of loss_type=ppo_clip takes the weight's place")
    if level not in ("token", "sequence"):
        raise Unsupported(f"{level!r} is neither token nor sequence")
    bounds = view[".rollout_is_threshold"]
    if bounds is None:
        raise NoEffect("rollout_is_threshold is null")
    if view["algorithm.adv_estimator"].endswith("optimal_token_baseline"):
        raise Unsupported("verl also weights this estimator's baseline by the importance weights")
    if level == "token" and view[f"{ACTOR}.policy_loss.loss_mode"] == "geo_mean":
        raise Unsupported("in geo_mean, verl takes the geometric mean of a response's weights")

    low, is_a_range, high = str(bounds).rpartition("_")  # outside a range such as `0.5_2.0`, a weight is 0
    options: Values = {"level": level, "max": float(high), "numerator": numerator}
    options["normalize"] = bool(view[".rollout_is_batch_normalize"])
    if is_a_range:
        options |= {"min": float(low), "mode": "mask"}
    return {f"ALGO.importance_sampling.{name}": value for name, value in options.items()}


def token_cap(cap: float, view: View) -> Values:
    return {"ALGO.importance_sampling.level": "token", "ALGO.importance_sampling.max": cap} if cap > 0 else {}


def rejection(criteria: str, view: View) -> Values:
    """Translate a list of criteria such as `token_k1,seq_max_k2`, with one threshold for all or one for each."""
    numerator = _numerator(view)
    names = list(dict.fromkeys(name.strip() for name in criteria.split(",")))
    if view[".rollout_rs_threshold"] is None:
        raise Unsupported("it needs a rollout_rs_threshold")
    thresholds = str(view[".rollout_rs_threshold"]).split(",")
    if len(thresholds) == 1:
        thresholds *= len(names)

    options: Values = {"numerator": numerator, "drops": _what_is_dropped(names, numerator, view)}
    for name, threshold in zip(names, thresholds, strict=True):
        if name in _RATIOS:
            low, is_a_range, high = threshold.rpartition("_")
            # verl bounds the sampler's probability over the trainer's, which is the inverse of our ratio.
            options[_RATIOS[name]] = [1 / float(high), 1 / float(low) if is_a_range else float(high)]
        elif divergence := _DIVERGENCE.fullmatch(name):
            options[f"max_kl.{divergence[1]}"] = float(threshold)
        else:
            raise Unsupported(f"{name!r} is no criterion such as token_k1, seq_mean_k1 or seq_max_k2")
    return {f"ALGO.rejection.{name}": value for name, value in options.items()}


def _what_is_dropped(criteria: list[str], numerator: str, view: View) -> str:
    """Return what verl leaves a rejected token out of. It clears the token in a mask that more than the loss reads."""
    aggregation = view[f"{ACTOR}.loss_agg_mode"]
    loss = view[f"{ACTOR}.policy_loss.loss_mode"]
    averages_responses = aggregation == "seq-mean-token-mean" or loss in ("gspo", "sapo", "geo_mean")
    if averages_responses and any(name.startswith("token") for name in criteria):
        raise Unsupported("verl then averages each response over the tokens that are left")
    if numerator == "current":
        return "policy_loss"
    if view["algorithm.adv_estimator"] not in WITHIN_GROUPS or loss in ("clip_cov", "kl_cov"):
        raise Unsupported("verl also hides rejected tokens from this estimator or this choice of tokens")
    # The V1 trainer counts an update's tokens before rejection, and all trainers count its responses so.
    return "batch" if aggregation == "token-mean" and not (averages_responses or is_v1(view)) else "loss"

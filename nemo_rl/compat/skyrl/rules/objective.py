"""Rules for SkyRL's objective: advantages, aggregation, KL, clipping, masks and the length penalty."""

from typing import Any

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import UNCAPPED, Values, length_penalty
from nemo_rl.compat.skyrl.programs import find_module, known_program
from nemo_rl.compat.skyrl.rules.releases import is_before_0_2
from nemo_rl.compat.skyrl.rules.sampling import lengths
from nemo_rl.config.files import read_text

_NO_UPPER_BOUND = 1e30
_AGGREGATIONS = {"token_mean": "token_mean", "sequence_mean": "sequence_mean", "prompt_mean": "prompt_mean"}


def estimator(name: str, view: View) -> str:
    assert view.row.values
    program = known_program(view)
    if name == "simple_baseline" and program and program.adds == "the batch's baseline":
        return "pkg://nemo_rl/compat/skyrl/estimators.py:batch_baseline"
    if name not in view.row.values:
        raise Unsupported(f"{name!r:.60} is none of {', '.join(view.row.values)}")
    return view.row.values[name]


def aggregation(name: str, view: View) -> Any:
    is_old = is_before_0_2(view)  # it reduced each micro-batch by itself
    if is_old and view[".policy_loss_type"] == "importance_sampling":
        return "token_sum"
    if name == "seq_mean_token_sum_norm":
        context = view["generator.max_input_length"] or view["trainer.max_prompt_length"]
        length = view[".max_seq_len"] or context + view["generator.sampling_params.max_generate_length"]
        return {"ALGO.loss.aggregation": "constant", "ALGO.loss.normalizer": length}
    if name == "token_mean_legacy" or (name == "token_mean" and is_old):  # the mean of the micro-batches' means
        return "sequence_mean" if (view["trainer.micro_train_batch_size_per_gpu"] or 1) == 1 else "token_mean"
    if name not in _AGGREGATIONS:
        raise Unsupported(f"{name!r} is none of {', '.join(_AGGREGATIONS)} and seq_mean_token_sum_norm")
    return "auto" if name == "token_mean" and view[".policy_loss_type"] not in ("gspo", "sapo") else name


def _learns_from_the_kl_loss(view: View) -> bool:
    """Return whether the KL term of the loss is on and has a gradient. It used to be computed without one."""
    return bool(view[".use_kl_loss"]) and not is_before_0_2(view)


def entropy(coefficient: float, view: View) -> Values:
    """Translate the entropy bonus, which is the mean over a micro-batch's tokens whatever `loss_reduction` is."""
    values: Values = {"ALGO.entropy_coeff": coefficient}
    if coefficient and not _learns_from_the_kl_loss(view):  # or else it is averaged as the KL term is
        has_token_budget = (view["trainer.max_tokens_per_microbatch"] or 0) > 0
        is_alone = (view["trainer.micro_train_batch_size_per_gpu"] or 1) == 1 and not has_token_budget
        values["ALGO.loss.penalty_aggregation"] = "sequence_mean" if is_alone else "token_mean"
    return values


def kl(coefficient: float, view: View) -> Values:
    """Translate the KL coefficient, which SkyRL uses for the loss, the reward, both or neither."""
    if view.algorithm == "distill":
        raise NoEffect("the example's reward is the whole log-ratio to the teacher")
    in_loss = _learns_from_the_kl_loss(view)
    in_reward = view[".use_kl_in_reward"]
    if not (in_loss or in_reward):
        if view[".use_kl_loss"]:
            raise NoEffect("in this SkyRL too: until 0.2 the KL loss had no gradient")
        raise NoEffect("use_kl_loss and use_kl_in_reward are off")
    if view[".use_abs_kl"]:
        estimator = "abs"
    elif view[".use_kl_estimator_k3"]:
        estimator = "k3"
    else:
        estimator = view[".kl_estimator_type"] or "k3"
    values: Values = {}
    if in_loss:
        values |= {"ALGO.kl_coeff": coefficient, "ALGO.kl_estimator": estimator}
        values["ALGO.loss.penalty_aggregation"] = "sequence_mean"
    if in_reward:
        values |= {"ALGO.kl_reward.coeff": coefficient, "ALGO.kl_reward.estimator": estimator}
    return values


def below_one(distance: float, view: View) -> float:
    return max(0, round(1 - distance, 12))


def above_one(distance: float, view: View) -> float:
    return 1 + distance


def lower_clip(distance: float, view: View) -> Values:
    if view[".policy_loss_type"] == "rollout_is":
        return {"ALGO.loss.min_ratio": below_one(distance, view)}
    return _clip("ALGO.loss.clip_low", distance, view)


def upper_clip(distance: float, view: View) -> Values:
    if view[".policy_loss_type"] == "rollout_is":
        return {"ALGO.loss.max_ratio": above_one(distance, view)}
    return _clip("ALGO.loss.clip_high", distance, view)


def _clip(target: str, distance: float, view: View) -> Values:
    """Set one side of the clip, unless the recipe leaves it to `clip_ratio`."""
    is_implied = not view.has(view.key) and (view.has(".eps_clip") or distance == 0.2)
    return {} if is_implied else {target: distance}


def sequence_mask(metric: str, view: View) -> Values:
    if metric not in ("geometric", "product"):
        raise Unsupported(f"{metric!r} is neither geometric nor product")
    name, target = ("geo", "geometric_ratio") if metric == "geometric" else ("product", "sequence_ratio")
    return {f"ALGO.rejection.{target}": [view[f".off_policy_correction.{name}_mask_{end}"] for end in ("low", "high")]}


def _thresholds(view: View) -> list[Any]:
    """Return the values of the key that is being translated and of its partner, the lower first."""
    stem = view.key.rpartition("_")[0]
    return [view[f"{stem}_low"], view[f"{stem}_high"]]


def outlier_mask(threshold: float, view: View) -> list[float]:
    low, high = _thresholds(view)
    return [low or 0, _NO_UPPER_BOUND if high is None else high]


def token_mask(threshold: float, view: View) -> list[float]:
    if None in _thresholds(view):
        raise NoEffect("SkyRL masks tokens only if both thresholds are set")
    return _thresholds(view)


def cap(limit: float, view: View) -> float:
    return limit if limit > 0 else UNCAPPED


def overlong(buffer: int, view: View) -> Values:
    program = known_program(view)
    is_dapo = program.adds == "a length penalty" if program else "dapo" in (view["entry_point"] or "")
    if not is_dapo and not view.has(view.key):
        raise NoEffect("only the DAPO examples charge it")
    penalty = view[".overlong_buffer_penalty_factor"]
    response = view["generator.sampling_params.max_generate_length"]
    if not (is_dapo and _penalty_counts_the_prompt(view)):
        return length_penalty(buffer, penalty, response, response)
    prompt = view["trainer.max_prompt_length"]
    context = view["generator.max_input_length"] or prompt
    if view["generator.max_turns"] > 1 or context < prompt:
        raise Unsupported("past max_input_length and one response this example gives a reward of 0")
    values = length_penalty(buffer, penalty, context + response, lengths(prompt, view)["policy.max_seq_len"])
    return values | {"ALGO.shaping.overlong_counts_prompt": True}


def _penalty_counts_the_prompt(view: View) -> bool:
    """Return whether a DAPO example measures the whole sequence. `main_dapo` did so until after skyrl-train 0.3."""
    if file := find_module(view["entry_point"], view):
        return "max_context_length" in read_text(file)
    return view.recipe.release == "train-0.3"

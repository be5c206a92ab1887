"""The rules for NeMo RL's rewards, advantages and losses."""

from nemo_rl.compat.nemo.lengths import max_seq_len
from nemo_rl.compat.nemo.sources import environments
from nemo_rl.compat.nemo.teachers import is_opd
from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import UNCAPPED, Values, cispo_bounds, length_penalty, ppo_bounds

_BOUNDS = {"tis": "clip", "icepop": "mask"}
_MAX_LOG_RATIO = 20
_REWARDS = "pkg://nemo_rl/compat/nemo/rewards.py"
_VERIFIERS = {"english_multichoice": "choice_reward", "multilingual_multichoice": "multilingual_choice_reward"}
_REWARD_PARTS = ("correctness", "format", "integer")  # of `math_multi_reward`, in the order of `reward_weights`


def estimator(name: str, view: View) -> Values | str:
    if name == "reinforce_plus_plus":
        return "reinforce++" if view[".adv_estimator.minus_baseline"] is False else "reinforce++_baseline"
    if name == "gdpo" and view["env.should_use_nemo_gym"]:
        parts = view[".adv_estimator.reward_weights"]
        return {"ALGO.advantage.name": name, "ALGO.advantage.parts": parts, "ALGO.advantage.whiten_over": "episodes"}
    if name == "gdpo":
        weights = view[".adv_estimator.reward_weights"] or [1] * len(_REWARD_PARTS)
        parts = dict(zip(_REWARD_PARTS, weights, strict=True))
        return {"ALGO.advantage.name": name, "ALGO.advantage.parts": parts, "ALGO.advantage.whiten_over": "episodes"}
    if name == "opd":  # the teacher's term is the whole advantage
        return "none"
    if name not in ("grpo", "gae"):
        raise Unsupported(f"{name!r} is none of grpo, gdpo, gae, opd and reinforce_plus_plus")
    return name


def lambdas(usual: float, view: View) -> Values:
    """Translate GAE's lambda, of which the policy and the critic may each have their own."""
    policy = view[".adv_estimator.gae_lambda_policy"]
    value = view[".adv_estimator.gae_lambda_value"]
    if policy is None:
        policy = usual
    if value is None:
        value = usual
    if alpha := view[".adv_estimator.length_adaptive_alpha"]:
        return {"ALGO.advantage.lam_by_length": alpha, "ALGO.advantage.return_lam": value}
    return {"ALGO.advantage.lam": policy, "ALGO.advantage.return_lam": None if value == policy else value}


def environment(name: str, view: View) -> Values:
    """Translate the environment that scores the data sets into a reward."""
    names = environments(view)
    if len(names) > 1:
        raise Unsupported("give each data set's reward a data_source in env.rewards")
    if names == {"reward_model"}:
        return {"ALGO.env.reward": f"model:{view['env.reward_model.model_name']}"}
    if names == {"math_multi_reward"}:
        return {f"ALGO.env.rewards.{part}.reward": f"{_REWARDS}:{part}_reward" for part in _REWARD_PARTS}
    if names - {"math"} and not (names == {"nemo_gym"} and view["env.should_use_nemo_gym"]):
        raise Unsupported(f"{min(names)!r:.60} is none of math, math_multi_reward, reward_model and nemo_gym")
    return {}


def reward(name: str, view: View) -> Values:
    if environments(view) - {"math"}:
        raise NoEffect("the data sets have another environment")
    if name == "dapo_math_verify":
        return {"ALGO.env.reward": f"{_REWARDS}:dapo_reward"}
    if name != "hf_math_verify":
        raise Unsupported(f"{name!r} is neither hf_math_verify nor dapo_math_verify")
    return {"ALGO.env.reward": "math"}


def verifier(kind: str, view: View) -> Values:
    """Translate what the math environment checks. For `math`, `math_verify_impl` chooses the reward."""
    if environments(view) - {"math"}:
        raise NoEffect("the data sets have another environment")
    if kind == "math":
        return {}
    if kind not in _VERIFIERS:
        raise Unsupported(f"{kind!r:.60} is none of math, {' and '.join(_VERIFIERS)}")
    return {"ALGO.env.reward": f"{_REWARDS}:{_VERIFIERS[kind]}"}


def scaling(is_on: bool, view: View) -> Values:
    """Translate a mapping from one range of rewards to another into a clip, a scale and a shift."""
    if not is_on:
        return {}
    low = view[".reward_scaling.source_min"]
    high = view[".reward_scaling.source_max"]
    new_low = view[".reward_scaling.target_min"]
    new_high = view[".reward_scaling.target_max"]
    scale = (new_high - new_low) / (high - low)
    values = {"min": low, "max": high, "scale": scale, "shift": new_low - low * scale}
    return {f"ALGO.shaping.{name}": value for name, value in values.items()}


def overlong(is_on: bool, view: View) -> Values:
    if not is_on:
        return {}
    factor = view[".reward_shaping.stop_properly_penalty_coef"]
    if factor is not None:
        if factor or view[".reward_scaling.enabled"]:
            raise Unsupported("a response that is cut off can only score 0 before scaling (stop_properly_penalty_coef)")
        return {"ALGO.shaping.zero_truncated": True}
    buffer = view[".reward_shaping.overlong_buffer_length"]
    penalty = view[".reward_shaping.overlong_buffer_penalty"]
    limit = min(view["policy.generation.max_new_tokens"], max_seq_len(view) - 1)
    return length_penalty(buffer, penalty, view[".reward_shaping.max_response_length"], limit)


def kl(coefficient: float, view: View) -> Values:
    """Translate the KL term. In the loss, NeMo RL weights it by a ratio whose gradient counts."""
    if view.algorithm == "distill" and not is_opd(view):
        raise NoEffect("this run is distill")
    if not coefficient:
        return {"ALGO.kl_coeff": 0}
    name = view[".reference_policy_kl_type"] or "k3"
    if not view[".use_kl_in_reward"]:
        weighting = "sampler" if view[".use_on_policy_kl_approximation"] else "current"
        limit = view[".kl_output_clamp_value"]
        values = {"coeff": coefficient, "estimator": name, "weighting": weighting}
        values["clip"] = "auto" if (name, limit) == ("k3", 10) else limit
        return {f"ALGO.kl_{option}": value for option, value in values.items()}
    if view.algorithm == "ppo":
        return {"ALGO.kl_reward.coeff": coefficient, "ALGO.kl_reward.estimator": name}
    if view["grpo.adv_estimator.name"] == "reinforce_plus_plus":
        raise Unsupported("with use_kl_in_reward, a token's KL also lowers the returns of earlier tokens here")
    raise NoEffect("with use_kl_in_reward, this estimator of NeMo RL's leaves the KL term out")


def kl_clamp(bound: float, view: View) -> Values:
    if bound < _MAX_LOG_RATIO:
        raise Unsupported(f"the log-ratio is clamped at {_MAX_LOG_RATIO}")
    return {}


def loss(per_token: bool, view: View) -> Values:
    """Choose the policy loss and its aggregation from NeMo RL's several switches."""
    wanted = "token_mean" if per_token else "sequence_mean"
    if view[".disable_ppo_ratio"] or view[".force_on_policy_ratio"]:  # a ratio of 1 has the same gradient
        return {"ALGO.loss.name": "policy_gradient", "ALGO.loss.aggregation": "auto" if per_token else wanted}
    usual = "sequence_mean" if view[".sequence_level_importance_ratios"] else "token_mean"
    values: Values = {"ALGO.loss.aggregation": "auto" if wanted == usual else wanted}
    low = view[".ratio_clip_min"]
    high = view[".ratio_clip_max"]
    if view[".use_cispo"]:
        return values | {"ALGO.loss.name": "cispo"} | cispo_bounds(low, high)
    values |= ppo_bounds(low, high)
    if usual == "sequence_mean":
        if view[".ratio_clip_c"]:
            raise Unsupported("gspo has no dual clip (ratio_clip_c)")
        return values | {"ALGO.loss.name": "gspo"}
    if view[".ratio_clip_c"]:
        values |= {"ALGO.loss.name": "dual_clip", "ALGO.loss.dual_clip_ratio": view[".ratio_clip_c"]}
    return values


def importance(is_on: bool, view: View) -> Values:
    if not is_on:
        return {}
    kind = view[".truncated_importance_sampling_type"] or "tis"
    high = view[".truncated_importance_sampling_ratio"] or UNCAPPED
    low = view[".truncated_importance_sampling_ratio_min"] or 0
    level = "sequence" if view[".sequence_level_importance_ratios"] else "token"
    if kind == "seq-mask-tis":  # the bounds choose whole responses, and the weights of those are not truncated
        values = {"level": level, "max": UNCAPPED}
        rejection = {"ALGO.rejection.geometric_ratio": [low, high]}
    elif kind in _BOUNDS:
        values = {"level": level, "mode": _BOUNDS[kind], "max": high, "min": low}
        rejection = {}
    else:
        raise Unsupported(f"truncated_importance_sampling_type {kind!r} is none of tis, icepop and seq-mask-tis")
    return rejection | {f"ALGO.importance_sampling.{name}": value for name, value in values.items()}


def logprob_error(limit: float, view: View) -> Values:
    """Translate the limit past which a response is left out of the loss and of its normaliser."""
    if view["loss_fn.truncated_importance_sampling_type"] == "seq-mask-tis":
        raise Unsupported("seq-mask-tis keeps its responses in the normaliser, and rejection.drops is one for both")
    return {"ALGO.rejection.max_error": limit, "ALGO.rejection.drops": "batch"}


def divergence(name: str, view: View) -> Values:
    """Translate the divergence of distillation, which NeMo RL takes over the teacher's likeliest tokens."""
    if is_opd(view):
        raise NoEffect("the estimator opd compares only the sampled token")
    if name not in ("forward", "reverse", "mixed"):
        raise Unsupported(f"{name!r} is none of forward, reverse and mixed")
    return {"distill.teacher.divergence": f"{name}_kl", "distill.teacher.estimator": "full"}

"""The policy loss, its aggregation, the KL terms and the estimators."""

from nemo_rl.compat.recipe import Missing, NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values, cispo_bounds, ppo_bounds, rounds
from nemo_rl.compat.verl.rules.programs import ACTOR, GSPO_IS_FIXED, ROLLOUT, require_filtering, version_numbers

_KL = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_LOSSES = {
    "vanilla": "dual_clip",
    "bypass_mode": "dual_clip",
    "gpg": "policy_gradient",
    "gspo": "gspo",
    "sapo": "sapo",
    "cispo": "cispo",
    "clip_cov": "clip_cov",
    "kl_cov": "kl_cov",
    "dppo_tv": "dppo",
    "dppo_kl": "dppo",
    "geo_mean": "gmpo",
    "dro": "dro",
}
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "token-sum": "token_sum",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "constant",
}


def loss(name: str, view: View) -> Values:
    if name not in _LOSSES:
        raise Unsupported(f"{name!r} is none of {', '.join(_LOSSES)}", loss("vanilla", view))
    if name == "bypass_mode" and view[".policy_loss.rollout_correction.loss_type"] == "reinforce":
        return {"ALGO.loss.name": "policy_gradient"}
    native = _LOSSES[name]
    if view.recipe.release == "0.3" and view.full(".clip_ratio_c") not in view.recipe.own_defaults:  # no dual clip yet
        native = "ppo_clip"
    values: Values = {"ALGO.loss.name": native}
    if native == "cispo":
        values |= cispo_bounds(_clip_distance("low", view), _clip_distance("high", view))
    if native in ("ppo_clip", "dual_clip", "gspo", "clip_cov", "dppo", "gmpo"):
        values |= ppo_bounds(_clip_distance("low", view), _clip_distance("high", view))
    if native == "dppo":
        values |= {"ALGO.loss.divergence": name.removeprefix("dppo_"), "ALGO.loss.ratio_cap": 3.0}
    return values


def ratio_bound(bound: float, view: View) -> Values:
    """Translate `clip_ratio_c`, which is the dual clip of one loss and a cap on the ratio in another."""
    if view[".policy_loss.loss_mode"].startswith("dppo"):
        return {"ALGO.loss.ratio_cap": bound}
    return {"ALGO.loss.dual_clip_ratio": bound}


def _clip_distance(side: str, view: View) -> float:
    distance = view[f".clip_ratio_{side}"]
    if distance is None:
        return view[".clip_ratio"] or 0.2
    return distance


def clip_ratio(ratio: float, view: View) -> Values:
    if view[".clip_ratio_low"] and view[".clip_ratio_high"]:
        raise NoEffect("in verl too, clip_ratio_low and clip_ratio_high take its place, and they default to 0.2")
    return {}


def aggregation(name: str, view: View) -> Values:
    if name not in _AGGREGATIONS:
        raise Unsupported(f"{name!r} is none of {', '.join(_AGGREGATIONS)}")
    native = _AGGREGATIONS[name]
    if native != "sequence_mean" and takes_the_sequence_mean(view):
        if not (view[".use_kl_loss"] or view[".entropy_coeff"]):
            raise NoEffect("in this verl too, the loss always takes the sequence mean")
        return {"ALGO.loss.penalty_aggregation": native}
    is_usual = native == "token_mean" and view[".policy_loss.loss_mode"] != "gspo"
    return {"ALGO.loss.aggregation": "auto" if is_usual else native}


def takes_the_sequence_mean(view: View) -> bool:
    """Return whether the policy loss ignores `loss_agg_mode`, which then aggregates only the KL and entropy terms."""
    loss = view[f"{ACTOR}.policy_loss.loss_mode"]
    if loss != "gspo":
        return loss in ("sapo", "geo_mean")
    if GSPO_IS_FIXED in view.recipe.own_defaults:
        return bool(view.recipe.own_defaults[GSPO_IS_FIXED])
    version = version_numbers(view)
    if version in ([], [0, 9]):
        raise Missing(
            f"{ACTOR}.loss_agg_mode: gspo follows it since verl 0.9.1, and took the sequence mean before. Import from "
            "within verl's checkout, or add --from verl-0.9.0 or --from verl-0.9.1."
        )
    return version < [0, 9, 1]


def estimator(name: str, view: View) -> Values:
    assert view.row.values
    if name not in view.row.values:
        raise Unsupported(f"{name!r} is none of {', '.join(view.row.values)}")
    is_alone = view[f"{ROLLOUT}.n"] == 1 and view.algorithm == "grpo"
    if is_alone and name in ("grpo", "rloo") and not view[".use_kl_in_reward"]:
        # verl has no baseline for a group of one, so the advantage is the reward.
        return {"ALGO.advantage.name": "reinforce++", "ALGO.advantage.whiten": False}
    return {"ALGO.advantage.name": view.row.values[name]}


def kl_estimator(name: str, view: View) -> str:
    bare = name.removesuffix("+")
    estimator = _KL.get(bare, bare)
    if name.endswith("+") and view.key.endswith("loss_type"):  # `+` changes the gradient, which only a loss has
        return f"{estimator}+"
    return estimator


def filter_mode(is_on: bool, view: View) -> str:
    if not is_on:
        return "none"
    require_filtering(view)
    return "filter"


def filter_round_size(prompts: int, view: View) -> int:
    require_filtering(view)
    return prompts


def filter_rounds(count: int, view: View) -> int:
    require_filtering(view)
    return rounds(count, view)


def filter_metric(name: str, view: View) -> str:
    require_filtering(view)
    if name == "seq_final_reward" and (
        view[".use_kl_in_reward"] or view["reward.reward_kwargs.overlong_buffer_cfg.enable"]
    ):
        raise Unsupported("groups are filtered on the reward before any penalty")
    return "reward" if name in ("seq_reward", "seq_final_reward", "score") else name


def reward_parts(names: list[str], view: View) -> Values:
    """Translate the rewards that GDPO compares one by one."""
    weights = view[".gdpo_reward_weights"] or [1.0] * len(names)
    return {"ALGO.advantage.parts": dict(zip(names, weights, strict=True))}

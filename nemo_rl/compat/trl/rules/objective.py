"""The loss, and the terms and weights that are added to it."""

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import UNCAPPED, Values, listed, ppo_bounds
from nemo_rl.compat.trl.rules.batches import steps
from nemo_rl.compat.trl.rules.programs import AGGREGATIONS, is_at_most, samples


def loss(names: str | list[str], view: View) -> Values:
    name, *others = listed(names, view)
    trainer = view["trainer"]
    if trainer == "grpo":
        return _policy_loss(name, view)
    known: dict[str, dict[str, Values]] = {
        "sft": {"nll": {}, "chunked_nll": {}},
        "kto": {"kto": {}},
        "cpo": {"sigmoid": {"dpo.preference_loss": "cpo"}, "simpo": {"dpo.preference_loss": "simpo"}},
        "dpo": {
            "sigmoid": {},
            "sigmoid_norm": {"dpo.preference_average_log_probs": True},
            "ipo": {"dpo.preference_loss": "ipo"},
        },
    }
    if others or name not in known[trainer]:
        raise Unsupported(f"{names!r:.60} is not one of {', '.join(known[trainer])}")
    if trainer == "dpo" and view["loss_weights"]:
        return known[trainer][name] | {"dpo.preference_loss_weight": listed(view["loss_weights"], view)[0]}
    return known[trainer][name]


def _policy_loss(name: str, view: View) -> Values:
    """Translate GRPO's loss_type, which names both a surrogate and an aggregation."""
    if name not in AGGREGATIONS:
        raise Unsupported(f"{name!r} is none of {', '.join(AGGREGATIONS)}")
    values: Values = {"ALGO.loss.aggregation": AGGREGATIONS[name]}
    if name == "bnpo" and view["per_device_train_batch_size"] == 1:  # it is the mean of the micro-batches' means
        values["ALGO.loss.aggregation"] = "sequence_mean"
    by_sequence = view["importance_sampling_level"] == "sequence"
    if by_sequence and (name in ("cispo", "sapo") or view["delta"]):
        raise Unsupported("a whole response's ratio is only clipped as in GSPO")
    if name == "cispo":
        return values | {"ALGO.loss.name": name, "ALGO.loss.max_ratio": view["epsilon_high"] or 5.0}
    if name == "sapo":
        return values | {"ALGO.loss.name": name}
    values |= ppo_bounds(view["epsilon"], view["epsilon_high"] or view["epsilon"])
    if view["delta"]:
        return values | {"ALGO.loss.name": "dual_clip", "ALGO.loss.dual_clip_ratio": view["delta"]}
    return values | {"ALGO.loss.name": "gspo" if by_sequence else "ppo_clip"}


def beta(value: float, view: View) -> Values:
    trainer = view["trainer"]
    if trainer == "grpo":
        return {"ALGO.kl_coeff": value, "ALGO.kl_clip": None} if value else {"ALGO.kl_coeff": value}
    if trainer == "rloo":
        return {"ALGO.kl_reward.coeff": value}
    if trainer == "orpo":
        return {"dpo.beta": value, "dpo.preference_loss": "orpo"}
    if trainer not in ("distillation", "gkd"):
        return {"ALGO.beta": value}
    values = {"distill.teacher.estimator": "full"} if samples(view) else {}
    if value in (0, 1):
        return values | {"ALGO.teacher.divergence": "reverse_kl" if value else "forward_kl"}
    return values | {"ALGO.teacher.divergence": "js", "ALGO.teacher.js_beta": value}


def share_of_samples(share: float, view: View) -> Values:
    """Translate GKD's lmbda, the chance that a batch has the student's samples in place of the rows' last replies."""
    if not share:
        return {"sft.train_on": "last"}
    if share < 1:
        raise Unsupported("a run learns either from the rows' replies, with lmbda=0, or from its samples, with lmbda=1")
    return {}


def temperature(value: float, view: View) -> Values:
    if not samples(view):
        raise NoEffect("nothing is sampled, and GKD's loss does not read it")
    values = {"generation.temperature": value, "ALGO.val_generation.temperature": value}
    if view["trainer"] == "gkd":  # it compares the untempered distributions, so the sampler's temperature is undone
        values["distill.teacher.temperature"] = 1 / value
    return values


def entropy(weight: float, view: View) -> Values:
    """Translate the entropy bonus, which is the mean over a micro-batch's tokens whatever loss_type is."""
    values: Values = {"ALGO.entropy_coeff": weight}
    if not weight:
        return values
    if not view["beta"]:
        is_alone = view["per_device_train_batch_size"] == 1
        return values | {"ALGO.loss.penalty_aggregation": "sequence_mean" if is_alone else "token_mean"}
    if view["loss_type"] in ("dr_grpo", "luspo"):
        raise Unsupported("TRL averages the entropy and sums this loss's KL term, and here the two are reduced alike")
    return values


def label_smoothing(share: float, view: View) -> float:
    name = listed(view["loss_type"], view)[0]
    if not (view["trainer"] == "cpo" or (name == "sigmoid" and is_at_most("0.28", view))):
        raise NoEffect(f"TRL's loss {name} does not read it")
    return share


def refresh(is_on: bool, view: View) -> int:
    if not is_on:
        raise NoEffect("its value asks for nothing")
    if not samples(view) or view["ref_model_mixup_alpha"] != 1:
        raise Unsupported("only in RL is the reference refreshed, and then it takes the policy's weights whole")
    return steps(view["ref_model_sync_steps"], view)


def correction(mode: str, view: View) -> Values:
    level, _, action = mode.partition("_")
    return {
        "ALGO.importance_sampling.level": level,
        "ALGO.importance_sampling.mode": {"truncate": "clip", "mask": "mask"}[action],
        "ALGO.importance_sampling.max": view["vllm_importance_sampling_clip_max"] or UNCAPPED,
        "ALGO.importance_sampling.min": view["vllm_importance_sampling_clip_min"] or 0.0,
    }

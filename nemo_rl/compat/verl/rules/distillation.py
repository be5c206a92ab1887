"""verl's on-policy distillation, as the options of `nemo-rl distill`."""

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values, ppo_bounds
from nemo_rl.compat.verl.rules.batches import is_one_update
from nemo_rl.compat.verl.rules.programs import ACTOR, ROLLOUT

_LOSS = "distillation.distillation_loss"
_TOP_K = "forward_kl_topk"


def learns_from_rewards(view: View) -> bool:
    return view.algorithm != "distill" or bool(view[f"{_LOSS}.use_task_rewards"])


def teacher_loss(mode: str, view: View) -> Values:
    """Translate the teacher's term. Without the task's rewards, it takes the place of the actor's whole loss."""
    if view[f"{ROLLOUT}.temperature"] not in (None, 1):
        raise Unsupported("verl's teacher has a temperature of 1, and ours has the sampler's")
    is_an_advantage = view[f"{_LOSS}.use_policy_gradient"]
    values: Values = {"distill.teacher.clip": view[f"{_LOSS}.loss_max_clamp"]}
    if learns_from_rewards(view):
        values["distill.teacher.coeff"] = view[f"{_LOSS}.distillation_loss_coef"]
    else:
        values |= {"distill.kl_coeff": 0, "distill.entropy_coeff": 0, "distill.kl_reward.coeff": 0}
        values |= {"distill.loss.name": "ppo_clip", "distill.advantage.name": "grpo"}
    if mode in ("k1", "kl") and is_an_advantage:
        return values | _sampled_kl(view)
    if mode == _TOP_K and not is_an_advantage:
        return values | _top_k_kl(view)
    raise Unsupported(f"it is neither k1 with use_policy_gradient, nor {_TOP_K} without", values)


def _sampled_kl(view: View) -> Values:
    # verl takes the student's log-prob from each update's own pass, and clips the teacher's term apart from a reward's.
    if not is_one_update(view) or view[f"{ACTOR}.ppo_epochs"] > 1:
        raise Unsupported("with several updates in a step, the student's log-prob is that before the first here")
    if not view["algorithm.rollout_correction.bypass_mode"]:  # the ratio is 1, so nothing is clipped
        return {}
    if learns_from_rewards(view):
        raise Unsupported("with bypass_mode, the teacher's term and the reward's are clipped together here")
    low, high = (view[f"{_LOSS}.clip_ratio_{side}"] for side in ("low", "high"))
    return {"distill.loss.name": "dual_clip", "distill.loss.dual_clip_ratio": 3.0} | ppo_bounds(low, high)


def _top_k_kl(view: View) -> Values:
    options = {
        "estimator": "full",
        "divergence": "forward_kl",
        "top_k": view[f"{_LOSS}.topk"],
        "other_tokens": "drop",
        "min_logprob": view[f"{_LOSS}.log_prob_min_clamp"],
        "min_divergence": 0,
    }
    return {f"distill.teacher.{name}": value for name, value in options.items()}


def teacher(name: str, view: View) -> str:
    """Translate a named teacher. verl sends all rows to a lone one, whatever its `key`."""
    teachers = view.under("distillation.teacher_models")
    names = {key.partition(".")[0] for key in teachers} - {"teacher_model"}
    if len(names) > 1:
        raise Unsupported("one teacher scores all rows here")
    if names and view.key.endswith(".teacher_model.model_path"):
        raise NoEffect("a named teacher takes its place")
    return name


def teacher_devices(nodes: int, view: View) -> Values:
    if view[f"{_LOSS}.loss_mode"] == _TOP_K:
        raise NoEffect("for an exact divergence, the teacher shares the policy's devices")
    gpus = view["distillation.n_gpus_per_node"]
    return {"distill.teacher.cluster.num_nodes": nodes, "distill.teacher.cluster.gpus_per_node": gpus}

"""The rules for NeMo RL's `on_policy_distillation`: GRPO whose advantage is the teacher's log-prob less the policy's.

That is our `distill` with the estimator `k1`, and with no advantage from the rewards.
"""

from nemo_rl.compat.nemo.placeholders import require_path
from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values

_BY_AGENT = "on_policy_distillation.teacher_model_by_agent_name"
_PLACEMENT = "on_policy_distillation.non_colocated_teachers"


def is_opd(view: View) -> bool:
    return view["grpo.adv_estimator.name"] == "opd"


def opd_teacher(is_on: bool, view: View) -> Values:
    """Translate the teachers of the agents, if they are all one model."""
    if not is_on:
        return {}
    if not is_opd(view):
        raise NoEffect("only the estimator opd reads the teachers' log-probs")
    names = set(view.under(_BY_AGENT).values())
    if len(names) > 1:
        raise Unsupported(f"a run has one teacher, and this recipe has {len(names)}. Train on each one's rows in turn")
    # A recipe's placeholder is often spread over many agents, so one key stands for them all.
    name = require_path(view["teacher.model_name"] or next(iter(names), None), "teacher.model_name", "the teacher")
    values = {"distill.teacher.model_name": name}
    if view.under("policy.hf_config_overrides"):
        raise Unsupported("policy.hf_config_overrides changes the teacher too. Set distill.teacher's own", values)
    if (view["policy.generation.top_p"] or 1) < 1 or (view["policy.generation.top_k"] or 0) > 0:
        raise Unsupported("NeMo RL cuts the teacher's distribution off at its own top_p and top_k", values)
    return values


def advantage_bound(bound: float, view: View) -> Values:
    """Translate a bound on the advantage, which under `opd` is the log-ratio to the teacher."""
    if not is_opd(view):
        return {view.row.to: bound}
    if view[".advantage_clip_low"] != -(view[".advantage_clip_high"] or 0):
        raise Unsupported("distill.teacher.clip bounds the log-ratio to the teacher equally on both sides")
    return {"distill.teacher.clip": abs(bound)}


def teachers_nodes(view: View) -> int:
    """Return how many of the cluster's nodes NeMo RL keeps for teachers. Here the teacher has the policy's GPUs."""
    if not (view["on_policy_distillation.enabled"] and view[f"{_PLACEMENT}.enabled"]):
        return 0
    shares_workers = view["on_policy_distillation.deduplicate_shared_teacher_checkpoints"] is not False
    usual = view[f"{_PLACEMENT}.default_teacher_cfg.num_nodes"] or 1
    nodes: dict[str, int] = {}
    for agent, model in view.under(_BY_AGENT).items():
        own = view[f"{_PLACEMENT}.teacher_overrides.{agent}.num_nodes"]
        nodes.setdefault(model if shares_workers else agent, own or usual)
    return sum(nodes.values())

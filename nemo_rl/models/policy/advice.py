"""The advice in out-of-memory errors: which config keys to change."""

from typing import NamedTuple

from nemo_rl.models.policy.planner import Budget


class MemoryAdvice(NamedTuple):
    """What to tell the user when a model runs out of memory, for each phase."""

    loading: str
    inference: str
    training: str
    saving: str

    @classmethod
    def of(cls, role: str, budget: Budget) -> "MemoryAdvice":
        section = "ppo.critic" if role == "critic" else "policy"
        key = f"{section}.max_tokens_per_micro_batch" if budget.unit == "tokens" else "micro_batch_size"
        smaller = f"Lower {key} (now {budget.limit})"
        offload = {"reference": "reference", "teacher": "teacher", "reward": "reward_model"}.get(role, "parameters")
        return cls(
            loading=f"Give it more workers, or set {section}.offload.{offload}=true.",
            inference=f"{smaller}, or split long samples with tensor_parallel_size or context_parallel_size.",
            training=f"{smaller}, set {section}.gradient_checkpointing=true or {section}.offload.optimizer=true, "
            "or give it more workers.",
            saving="Set checkpoint.save_in_background=false, or give it more workers.",
        )

"""Whether a checkpoint belongs to the run that is about to continue it."""

from fnmatch import fnmatchcase
from typing import Any

from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import flatten
from nemo_rl.errors import UserError

# Keys that change a run's length, layout, speed or records. Data and reward are compared by content, not by path.
_HARMLESS = (
    "name",
    "cluster.*",
    "logger.*",
    "checkpoint.*",
    "data.dataset_name",
    "data.val_*",
    "policy.dtensor_cfg.*",
    "policy.gradient_checkpointing",
    "policy.max_tokens_per_micro_batch",
    "generation.backend",
    "generation.max_num_seqs",
    "generation.vllm_cfg.*",
    "grpo.max_num_steps",
    "grpo.max_num_epochs",
    "grpo.micro_batch_size",
    "grpo.gradient_accumulation_steps",
    "grpo.val_*",
    "grpo.env.num_workers",
    "grpo.env.reward",
)


def describe(config: RunConfig, contents: dict[str, str]) -> dict[str, Any]:
    """All that decides what a run learns. `contents` holds hashes of its inputs."""
    flat = flatten(config.model_dump(mode="json"))
    return {key: value for key, value in flat.items() if not any(fnmatchcase(key, p) for p in _HARMLESS)} | contents


def refuse_changes(saved: dict[str, Any], current: dict[str, Any], checkpoint: str) -> None:
    # An option that the checkpoint's release did not have is no change, but a new argument to the reward is.
    keys = [key for key in saved | current if (key in saved and key in current) or "_kwargs" in key]
    changes = [f"  {k}: {saved.get(k)!r} -> {current.get(k)!r}" for k in keys if saved.get(k) != current.get(k)]
    if changes:
        raise UserError(
            "\n".join([f"this run differs from the one in {checkpoint}:", *changes])
            + "\nSet checkpoint.allow_changes=true to resume anyway, checkpoint.resume=never to start afresh, "
            "or another name or logger.log_dir to keep the two apart."
        )

"""Whether a checkpoint belongs to the run that is about to continue it."""

import re
from fnmatch import fnmatchcase
from typing import Any

from nemo_rl.config.parallel import CHANGES_THE_RESULT
from nemo_rl.config.run import ALGORITHMS, RunConfig
from nemo_rl.config.schema import flatten
from nemo_rl.errors import UserError

# Keys that change a run's length, layout, speed or records. Data and code are compared by content, not by path.
_HARMLESS = (
    "name",
    "cluster.*",
    "logger.*",
    "profile.*",
    "checkpoint.*",
    "recovery.*",
    "data.dataset_name",
    "data.dataset_class",
    "data.dataset_kwargs*",
    "data.sampler",
    "data.val_*",
    "data.num_workers",
    "data.cache_dir",
    "data.prefetch_factor",
    "data.pin_memory",
    "plugins",
    "*.dtensor_cfg.*",
    "*.megatron_cfg.*",
    "*.offload.*",
    "*.hf_config_overrides",
    "*.hf_config_overrides.attn_implementation",
    "policy.gradient_checkpointing",
    "policy.max_tokens_per_micro_batch",
    "generation.backend",
    "generation.max_num_seqs",
    "generation.cuda_graphs",
    "generation.max_requests_in_flight",
    "generation.sync_bucket_mib",
    "generation.offload",
    "generation.model_name",
    "generation.length_penalty",
    "generation.early_stopping",
    "generation.pad_token_id",
    "generation.urls",
    "generation.cluster.*",
    "generation.endpoint.*",
    "generation.vllm_cfg.*",
    "generation.sglang_cfg.*",
)
_HARMLESS_IN_SECTION = (
    "max_num_steps",
    "max_num_epochs",
    "global_batch_size",  # the size of an update is compared, however it is set
    "micro_batch_size",
    "gradient_accumulation_steps",
    "val_*",
    "env.num_workers",
    "env.reward",
    "env.max_threads",
    "env.max_episode_retries",
    "env.check_tokens",
    "env.remote.*",
    "env.*.url",
    "env.*.api_key",
    "env.sandbox.backend",
    "env.sandbox.max_concurrent",
    "env.search.log_requests",
    "env.rewards.*.reward",
    "env.rewards.*.num_workers",
    "*.max_calls_per_minute",
    "*.cluster.*",
    "max_logprob_error",
    "critic.micro_batch_size",
    "critic.max_tokens_per_micro_batch",
    "critic.gradient_checkpointing",
)


def describe(config: RunConfig, contents: dict[str, str]) -> dict[str, Any]:
    """All that decides what a run learns. `contents` holds hashes of its inputs."""
    algorithm = config.algorithm
    flat = flatten(config.model_dump(mode="json", exclude=set(ALGORITHMS) - {algorithm}))
    harmless = [*_HARMLESS, *(f"{algorithm}.{pattern}" for pattern in _HARMLESS_IN_SECTION)]
    options = {key: value for key, value in flat.items() if not any(fnmatchcase(key, p) for p in harmless)}
    options |= {key: value for key, value in flat.items() if key.rpartition("_kwargs.")[2] in CHANGES_THE_RESULT}
    return {"the algorithm": algorithm} | options | contents


def refuse_changes(saved: dict[str, Any], current: dict[str, Any], checkpoint: str) -> None:
    # An option that the checkpoint's release did not have is no change, but a new argument to the reward is.
    keys = [key for key in saved | current if (key in saved and key in current) or re.search("kwargs.|_overrides", key)]
    changes = [f"  {k}: {saved.get(k)!r} -> {current.get(k)!r}" for k in keys if saved.get(k) != current.get(k)]
    if changes:
        raise UserError(
            "\n".join([f"this run differs from the one in {checkpoint}:", *changes])
            + "\nSet checkpoint.allow_changes=true to resume anyway, checkpoint.resume=never to start afresh, "
            "or another name or logger.log_dir to keep the two apart."
        )

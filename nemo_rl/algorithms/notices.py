"""Options that mean nothing in this run, or less than they seem to."""

import logging
from collections.abc import Iterator

from nemo_rl.config.rl import RLConfig
from nemo_rl.config.run import ALGORITHMS, RunConfig
from nemo_rl.config.schema import changed_keys
from nemo_rl.config.training import UpdateConfig

log = logging.getLogger("nemo_rl")

# Why, and the keys or sections, that have no effect.
Idle = Iterator[tuple[str, list[str]]]

_COLUMNS = {"sft": ["response_key", "text_key"], "dpo": ["chosen_key", "rejected_key"]}
_COLUMNS["rm"] = _COLUMNS["dpo"]


def give_notices(config: RunConfig, *more: tuple[str, list[str]]) -> None:
    """One for each idle key or section that is not at its default."""
    changed = changed_keys(config)
    for reason, names in [*_idle(config), *more]:
        for name in names:
            if within := [key for key in changed if f"{key}.".startswith(f"{name}.")]:
                log.warning("%s has no effect: %s.", name, reason)
                changed = [key for key in changed if key not in within]


def _idle(config: RunConfig) -> Idle:
    own = config.algorithm
    yield f"this run is {own}", [name for name in ALGORITHMS if name != own]
    columns = {"answer_key", *_COLUMNS["sft"], *_COLUMNS["dpo"]} - set(_COLUMNS.get(own, ["answer_key"]))
    yield f"{own} does not read such a column", _under("data", *sorted(columns))
    yield "rows are tokenised before the first step", _under("data", "prefetch_factor", "pin_memory")
    yield "samples are packed", ["data.tokenization.padding_side"]
    if own in _COLUMNS:
        sampling = [name for name in type(config.generation).model_fields if name != "eos_token_id"]
        yield f"{own} samples nothing", _under("generation", *sampling)
        yield f"data.tokenization limits the rows of {own}", _under("data", "max_prompt_length", "overlong_prompts")
    else:
        yield "data.max_prompt_length and data.overlong_prompts limit prompts", ["data.tokenization"]
        if getattr(config, own).env.reward_model:
            yield "the reward is a model", _under(f"{own}.env", "reward_kwargs", "reward_timeout", "num_workers")
    for key in ("dataset_class", "sampler"):
        if not getattr(config.data, key):
            yield f"data.{key} is not set", [f"data.{key.removesuffix('_class')}_kwargs"]
    yield from _idle_in_evaluation(config) if own == "eval" else _idle_in_training(config)


def _idle_in_training(config: RunConfig) -> Idle:
    own, options = config.algorithm, config.training
    if config.data.sampler:
        yield "data.sampler orders the rows", ["data.shuffle"]
    if not config.policy.lora.rank:
        yield "policy.lora.rank is 0", ["policy.lora"]
    if not config.data.validates:
        keys = _under(own, "val_period", "val_batches", "val_generation")
        yield "there is no validation data (data.val_dataset_name or data.val_fraction)", keys
    yield from _idle_in_schedule(own, options)
    if own == "dpo" and not config.dpo.sft_loss_weight:
        yield "dpo.sft_loss_weight is 0, so it changes only the logged sft_loss", ["dpo.sft_average_log_probs"]
    if isinstance(options, RLConfig) and not options.val_generation.temperature:
        yield "its temperature is 0", _under(f"{own}.val_generation", "top_k", "top_p")
    if own == "grpo":
        yield "GRPO has no critic", _under(own, "value_learning_rate", "value_clip_ratio")
    if own == "ppo":
        yield from _idle_in_schedule("ppo.critic", config.ppo.critic)
        if not config.ppo.critic.lora.rank:
            yield "ppo.critic.lora.rank is 0", ["ppo.critic.lora"]
        if not config.ppo.kl_reward.target:
            yield "ppo.kl_reward.target is not set", ["ppo.kl_reward.horizon"]


def _idle_in_schedule(section: str, options: UpdateConfig) -> Idle:
    if options.lr_schedule == "constant":
        yield f"{section}.lr_schedule is constant", [f"{section}.min_lr_ratio"]


def _idle_in_evaluation(config: RunConfig) -> Idle:
    order = _under("data", "shuffle", "sampler", "drop_last", "dataset_weights", "dataset_cfg.max_samples")
    yield "eval trains nothing", ["checkpoint", "policy.lora", "policy.gradient_checkpointing", *order]
    if config.eval.dataset_name:
        sources = ("dataset_name", "dataset_key", "val_dataset_name", "val_dataset_key", "val_fraction")
        yield "eval.dataset_name names the rows", _under("data", *sources)
    elif config.data.validates:
        yield "the data section names the validation rows", ["eval.dataset_key"]
    if not config.generation.temperature:
        yield "generation.temperature is 0", _under("generation", "top_k", "top_p")
    if "accuracy" not in config.eval.metrics:
        yield "accuracy is not among eval.metrics", _under("eval", "env", "pass_k")


def _under(section: str, *names: str) -> list[str]:
    return [f"{section}.{name}" for name in names]

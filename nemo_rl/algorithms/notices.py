"""Options that mean nothing in this run, or less than they seem to."""

import logging

from nemo_rl.config.run import RunConfig

log = logging.getLogger("nemo_rl")


def give_notices(config: RunConfig, *, validates: bool, steps: int, updates_per_step: int) -> None:
    grpo, val = config.grpo, config.grpo.val_generation

    def idle(reason: str, *names: str) -> None:
        for name in names:
            if getattr(grpo, name) != type(grpo).model_fields[name].default:
                log.warning("grpo.%s has no effect: %s.", name, reason)

    if not validates:
        idle("there is no validation data (data.val_dataset_name)", "val_period", "val_batches", "val_generation")
    elif val.temperature == 0 and (val.top_k or val.top_p < 1):
        log.warning("grpo.val_generation.top_k and top_p have no effect: its temperature is 0.")
    if grpo.lr_schedule == "constant":
        idle("grpo.lr_schedule is constant", "min_lr_ratio")
    if updates_per_step == 1:
        idle("with one update per step the ratio is always 1", "clip_ratio")
    if grpo.warmup_steps > steps:
        log.warning("grpo.warmup_steps is %d, and the run ends after %d.", grpo.warmup_steps, steps)
    if config.generation.cuts_off:
        log.warning("train/logprob_error is not logged: with top_p or top_k the sampler's distribution is another.")

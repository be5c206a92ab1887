"""The rows of each step and of a validation, and the size of an update."""

import logging
from collections.abc import Sequence
from typing import Any

from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.run import RunConfig
from nemo_rl.data.order import Order, RowOrder, SamplerOrder
from nemo_rl.errors import UserError
from nemo_rl.runtime.lifecycle.schedule import samples_per_replica

log = logging.getLogger("nemo_rl")

DEFAULT_BATCH_SIZE = 32  # without sampling


def plan_order(config: RunConfig, records: Sequence[Any], per_step: int, key: str) -> Order:
    data = config.data
    if data.sampler:
        return SamplerOrder(records, per_step, data, config.data_seed)
    if len(records) < per_step:
        shortage = f"{config.algorithm}.{key} is {per_step}, and the data has only {len(records)} rows"
        if data.drop_last:
            raise UserError(f"{shortage}, which data.drop_last leaves out")
        log.warning("%s. Each step takes them all.", shortage)
    return RowOrder(len(records), per_step, seed=config.data_seed, shuffle=data.shuffle, drop_last=data.drop_last)


def validation_rows(config: RunConfig, rows: int, per_step: int) -> list[int]:
    """The rows that `val_batches` leaves, evenly spaced so that they come from every data set."""
    count = min(rows, (config.training.val_batches or rows) * per_step)
    return [index * rows // count for index in range(count)]


def check_updates(config: RunConfig, size: int) -> None:
    if (samples := config.rl.samples_per_step) % size:
        raise UserError(f"{config.algorithm}.global_batch_size ({size}) must divide a step's {samples} samples")


def derived_size(config: RunConfig, workers: int) -> int:
    """What `gradient_accumulation_steps` makes of an update, or 0 without it."""
    options, replicas = config.training, workers // config.policy.layout.sizes.per_replica
    return (options.micro_batch_size or 0) * (options.gradient_accumulation_steps or 0) * replicas


def update_size(config: RunConfig, default: int, workers: int, resumed: Checkpoint | None) -> int:
    """Return the samples in an update. A resumed run whose options for that are the same keeps it in any layout."""
    options, section = config.training, config.algorithm
    replicas, derived = workers // config.policy.layout.sizes.per_replica, derived_size(config, workers)
    if options.global_batch_size:
        if options.gradient_accumulation_steps and derived != options.global_batch_size:
            log.warning(f"{section}.gradient_accumulation_steps has no effect: {section}.global_batch_size decides.")
        return options.global_batch_size
    size, origin = derived or default, f"micro_batch_size x gradient_accumulation_steps x {replicas} replicas"
    if derived and resumed and _samples_per_replica(resumed, section) == derived // replicas:
        size, origin = resumed.state["update_size"], "as in the checkpoint"
    if derived or size != default:
        log.warning("%s.global_batch_size is %d: %s.", section, size, origin)
    return size


def _samples_per_replica(checkpoint: Checkpoint, section: str) -> int:
    """Return what the checkpoint's run derived the size of an update from, or 0 if it did not derive it."""
    if "samples_per_replica" in checkpoint.state:
        return checkpoint.state["samples_per_replica"]
    return samples_per_replica(checkpoint.options()[section])  # format 2

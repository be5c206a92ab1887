"""The rows of each step and of a validation, and the size of an update."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.run import RunConfig
from nemo_rl.data.order import Order, RowOrder, SamplerOrder, chances_by_share
from nemo_rl.data.packs import PackOrder, Packs
from nemo_rl.errors import UserError
from nemo_rl.runtime.lifecycle.schedule import samples_per_replica

log = logging.getLogger("nemo_rl")

DEFAULT_BATCH_SIZE = 32  # for the algorithms that do not sample


def plan_order(config: RunConfig, records: Sequence[Any], per_step: int, key: str) -> Order:
    """Return the order in which steps take the rows. `key` is the option that sets `per_step`, for messages."""
    data = config.data
    if data.sampler:
        return SamplerOrder(records, per_step, data, config.data_seed)
    chances = chances_by_share(records, data.dataset_shares) if data.dataset_shares else None
    return _plain_order(config, len(records), "rows", per_step, key, chances)


def rows_in_a_step(config: RunConfig, count: int, per_step: int) -> int:
    """Return how many rows or packs a full step takes. Only a sampler can give it more than the `count` there are."""
    return per_step if config.data.sampler else min(count, per_step)


def plan_pack_order(config: RunConfig, packs: Packs, per_step: int) -> Order:
    """Return the order in which steps take the rows, `per_step` packs at a time."""
    return PackOrder(packs, _plain_order(config, len(packs), "packs", per_step, "global_batch_size"))


def _plain_order(
    config: RunConfig, count: int, unit: str, per_step: int, key: str, chances: np.ndarray | None = None
) -> RowOrder:
    data = config.data
    if count < per_step:
        shortage = f"{config.algorithm}.{key} is {per_step}, and the data has only {count} {unit}"
        if data.drop_last:
            raise UserError(f"{shortage}, which data.drop_last leaves out")
        log.warning("%s. Each step takes them all.", shortage)
    return RowOrder(
        count, per_step, seed=config.data_seed, shuffle=data.shuffle, drop_last=data.drop_last, chances=chances
    )


def validation_rows(config: RunConfig, rows: int, per_step: int) -> list[int]:
    """Return the indices of the rows that `val_batches` allows, evenly spaced so as to cover every data set."""
    count = min(rows, (config.training.val_batches or rows) * per_step)
    return [index * rows // count for index in range(count)]


def check_updates(config: RunConfig, size: int) -> None:
    """Refuse an update size that does not divide the samples of an RL step, or that is too small for KTO."""
    if config.algorithm == "kto" and size < 2:
        raise UserError("kto.global_batch_size must be at least 2: KTO puts each prompt before another row's response")
    if config.generates and (samples := config.rl.samples_per_step) % size:
        raise UserError(f"{config.algorithm}.global_batch_size ({size}) must divide a step's {samples} samples")


def derived_size(config: RunConfig, workers: int) -> int:
    """Return the update size that `gradient_accumulation_steps` implies, or 0 if it is not set."""
    options = config.training
    replicas = workers // config.policy.layout.sizes.per_replica
    return (options.micro_batch_size or 0) * (options.gradient_accumulation_steps or 0) * replicas


def update_size(config: RunConfig, default: int, workers: int, resumed: Checkpoint | None) -> int:
    """Return the number of samples in an update.

    A size that follows from `gradient_accumulation_steps` depends on the number of replicas. A resumed run keeps its
    checkpoint's size in any layout, unless those options have changed.
    """
    options = config.training
    section = config.algorithm
    replicas = workers // config.policy.layout.sizes.per_replica
    derived = derived_size(config, workers)
    if options.global_batch_size:
        if options.gradient_accumulation_steps and derived != options.global_batch_size:
            log.warning(f"{section}.gradient_accumulation_steps has no effect: {section}.global_batch_size decides.")
        return options.global_batch_size
    size = derived or default
    origin = f"micro_batch_size x gradient_accumulation_steps x {replicas} replicas"
    if derived and resumed and _samples_per_replica(resumed, section) == derived // replicas:
        size = resumed.state["update_size"]
        origin = "as in the checkpoint"
    if derived or size != default:
        log.warning("%s.global_batch_size is %d: %s.", section, size, origin)
    return size


def _samples_per_replica(checkpoint: Checkpoint, section: str) -> int:
    """Return what the checkpoint's run derived the size of an update from, or 0 if it did not derive it."""
    if "samples_per_replica" in checkpoint.state:
        return checkpoint.state["samples_per_replica"]
    return samples_per_replica(checkpoint.options()[section])  # format 2

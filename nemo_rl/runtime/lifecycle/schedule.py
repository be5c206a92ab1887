"""How long a run is, and its learning rate and updates at each step."""

import math
import random
from collections.abc import Mapping
from itertools import chain
from typing import Any

from nemo_rl.batch import Batch
from nemo_rl.config.training import TrainingConfig, UpdateConfig


def total_steps(config: TrainingConfig, steps_per_epoch: int) -> int:
    """Return the lower of the two limits that are set, or one epoch if neither is."""
    by_epochs = config.max_num_epochs and config.max_num_epochs * steps_per_epoch
    return min(filter(None, [by_epochs, config.max_num_steps]), default=steps_per_epoch)


def learning_rate(peak: float, config: UpdateConfig, step: int, total: int) -> float:
    """Return the rate at a step from 1 to `total`. By default it is never 0, so no step is wasted."""
    total = config.lr_total_steps or total
    step = min(step, max(total, config.warmup_steps))
    warmup = _warmup_steps(config, total)
    if step <= 0:  # as while the policy waits for its critic
        return 0.0
    if step <= warmup:
        rises = step - 1 if config.warmup_counts_from_zero else step
        return peak * (rises + config.warmup_start_ratio * (warmup - rises)) / warmup
    progress = (step - 1 - warmup) / (total - warmup)
    cosine = (1 + math.cos(2 * config.lr_cycles * math.pi * progress)) / 2
    left = {"constant": 1, "linear": 1 - progress, "cosine": cosine}[config.lr_schedule]
    return peak * (1 - (1 - config.min_lr_ratio) * (1 - left))


def _warmup_steps(config: UpdateConfig, total: int) -> int:
    if config.warmup_steps:
        return config.warmup_steps
    if config.warmup_rounds_down:
        return int(config.warmup_ratio * total)
    return math.ceil(round(config.warmup_ratio * total, 9))


def minibatches(
    batch: Batch, size: int, epochs: int, seed: int | None, *, whole_groups: bool = False
) -> list[list[int]]:
    """List the samples of each update of `size` episodes.

    A seed shuffles whole groups, which go on sharing their prompts. With `whole_groups` an update takes the rest of
    its last group too.
    """
    samples_of = {samples[0]: samples for samples in batch.episodes()}
    groups = batch.groups(list(samples_of))
    shuffler = random.Random(seed)
    updates: list[list[int]] = []
    for _ in range(epochs):
        if seed is not None:
            shuffler.shuffle(groups)
        taken = size  # episodes in the last update
        for unit in groups if whole_groups else ([first] for first in chain(*groups)):
            if taken >= size:
                updates.append([])
                taken = 0
            updates[-1] += [sample for first in unit for sample in samples_of[first]]
            taken += len(unit)
    return updates


def samples_per_replica(options: Mapping[str, Any]) -> int:
    """Return `micro_batch_size` x `gradient_accumulation_steps` if that decides the size of an update, and else 0."""
    if options.get("global_batch_size"):
        return 0
    return (options.get("micro_batch_size") or 0) * (options.get("gradient_accumulation_steps") or 0)

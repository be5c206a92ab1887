"""How long a run is, and its learning rate and updates at each step."""

import math
import random
from collections.abc import Mapping
from itertools import chain
from typing import Any

from nemo_rl.batch import Batch
from nemo_rl.config.training import TrainingConfig, UpdateConfig


def total_steps(config: TrainingConfig, steps_per_epoch: int) -> int:
    by_epochs = config.max_num_epochs and config.max_num_epochs * steps_per_epoch
    return min(filter(None, [by_epochs, config.max_num_steps]), default=steps_per_epoch)


def learning_rate(peak: float, config: UpdateConfig, step: int, total: int) -> float:
    """For steps from 1 to `total`. It neither begins nor ends at 0, so that no step's samples are wasted."""
    total = config.lr_total_steps or total
    step = min(step, max(total, config.warmup_steps))
    warmup = config.warmup_steps or math.ceil(round(config.warmup_ratio * total, 9))
    if step <= warmup:
        return peak * (step + config.warmup_start_ratio * (warmup - step)) / warmup
    progress = (step - 1 - warmup) / (total - warmup)
    cosine = (1 + math.cos(2 * config.lr_cycles * math.pi * progress)) / 2
    left = {"constant": 1, "linear": 1 - progress, "cosine": cosine}[config.lr_schedule]
    return peak * (1 - (1 - config.min_lr_ratio) * (1 - left))


def minibatches(batch: Batch, size: int, epochs: int, seed: int | None) -> list[list[int]]:
    """The samples of each update of `size` episodes. A seed shuffles whole groups, which go on sharing prompts."""
    episodes = batch.episodes()
    shuffler, groups, updates = random.Random(seed), batch.groups([samples[0] for samples in episodes]), []
    by_first = {samples[0]: samples for samples in episodes}
    for _ in range(epochs):
        if seed is not None:
            shuffler.shuffle(groups)
        order = [by_first[first] for group in groups for first in group]
        updates += [list(chain(*order[start : start + size])) for start in range(0, len(order), size)]
    return updates


def samples_per_replica(options: Mapping[str, Any]) -> int:
    """Return `micro_batch_size` x `gradient_accumulation_steps` if that decides the size of an update, and else 0."""
    if options.get("global_batch_size"):
        return 0
    return (options.get("micro_batch_size") or 0) * (options.get("gradient_accumulation_steps") or 0)

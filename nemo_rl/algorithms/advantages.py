"""From rewards to advantages. An estimator adds the column `advantages` to a batch."""

from collections.abc import Callable

import torch

from nemo_rl.batch import Batch

Estimator = Callable[[Batch], Batch]


def grpo_advantages(batch: Batch) -> Batch:
    """(R - mean) / (deviation + 1e-6) over the episodes of each group, on every token."""
    rewards, episodes = batch.scalars["reward"], batch.scalars["episode"].tolist()
    advantages = torch.zeros_like(rewards)
    for group in batch.groups():
        peers = rewards[list({episodes[sample]: sample for sample in group}.values())]  # each episode counts once
        if peers.max() > peers.min():  # else exactly 0, not rounding noise over a tiny deviation
            advantages[group] = (rewards[group] - peers.mean()) / (peers.std() + 1e-6)
    return batch.with_columns(advantages=batch.spread(advantages.float()))

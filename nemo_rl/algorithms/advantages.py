"""From rewards to advantages. An estimator adds the column `advantages` to a batch."""

from collections.abc import Callable
from dataclasses import dataclass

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


@dataclass(frozen=True)
class GAE:
    """Generalised advantage estimation (Schulman et al. 2015). It reads `values`, and adds `returns` as well.

    A sample's reward falls on its last trained token, beside any `token_rewards`. Untrained tokens take no time.
    """

    gamma: float = 1.0
    lam: float = 1.0
    whiten: bool = True

    def __call__(self, batch: Batch) -> Batch:
        actions = batch.trained_only()
        values, last = actions["values"].double(), actions.lengths.cumsum(0)[actions.lengths > 0] - 1
        rewards = actions.columns.get("token_rewards", torch.zeros_like(values)).double()
        rewards = rewards.index_add(0, last, actions.scalars["reward"][actions.lengths > 0])
        advantages = rewards + self.gamma * values.roll(-1).index_fill(0, last, 0) - values
        ends, lengths = last, actions.lengths[actions.lengths > 0]
        for back in range(1, int(lengths.max())):  # all samples at once, from their ends
            ends, lengths = ends[lengths > back], lengths[lengths > back]
            advantages[ends - back] += self.gamma * self.lam * advantages[ends - back + 1]
        returns = advantages + values
        if self.whiten:
            variance = advantages.var() if len(advantages) > 1 else 0
            advantages = (advantages - advantages.mean()) / (variance + 1e-8) ** 0.5
        blank, trained = torch.zeros(len(batch["tokens"])), batch["trained"]
        return batch.with_columns(
            advantages=blank.masked_scatter(trained, advantages.float()),
            returns=blank.masked_scatter(trained, returns.float()),
        )

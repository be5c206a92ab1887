"""The estimators that SkyRL's examples register."""

from torch import Tensor

from nemo_rl.batch import Batch


def batch_baseline(batch: Batch) -> Tensor:
    """The reward less the mean reward of the whole step."""
    rewards = batch.scalars["reward"]
    return batch.spread(rewards - rewards.mean())

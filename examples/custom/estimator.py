"""An estimator of your own: grpo.advantage.name=examples/custom/estimator.py:above_quantile"""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from nemo_rl import Batch


def above_quantile(batch: Batch, quantile: Annotated[float, Field(ge=0, le=1)] = 0.5) -> Tensor:
    """The reward less a quantile of its group's, which one lucky response cannot move."""
    advantages = batch.scalars["reward"].clone()
    for group in batch.groups():
        advantages[group] -= advantages[group].quantile(quantile)
    return batch.spread(advantages)

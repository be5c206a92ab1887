"""PPO (Schulman et al. 2017): a critic predicts each token's return, and the policy moves towards what beats it.

    for each step:                                                      rl/loop.py
        sample responses, and score them                                rollouts/
        reward of each token -= coeff * KL(policy || reference)         rl/kl_reward.py
        A, returns = GAE(rewards, the critic's values)                  advantages/formulas.py: gae
        for each minibatch, minimise over its tokens:                   rl/critic.py
            (value - return)^2 / 2, clipped                             ValueLoss, below
        after the critic's warm-up, for each minibatch, minimise:       rl/actor.py
            ratio = policy(token) / policy before the step(token)
            -min(ratio * A, clip(ratio, 1 - eps, 1 + eps) * A)          losses/surrogates.py: ppo_clip

The KL can be a term of the loss instead, as in grpo.py, and any of the surrogates can take the place of the clip.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.kl_reward import KLReward
from nemo_rl.algorithms.losses.aggregation import token_mean
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.batch import Batch
from nemo_rl.config.run import RunConfig
from nemo_rl.models.policy.interface import Output, Outputs
from nemo_rl.runtime.rl.method import Method


def method(config: RunConfig) -> Method:
    options = config.ppo
    loss = PolicyGradientLoss.of(options, "ppo", config.generation.max_new_tokens)
    return Method(
        kl_reward=KLReward.of(options.kl_reward),
        estimator=Estimator.of(options.advantage, "ppo"),
        value_loss=ValueLoss(options.value_clip_ratio, loss.aggregation),
        loss=loss,
        first_update=options.critic_warmup + 1,
    )


@dataclass(frozen=True)
class ValueLoss:
    """Half the larger squared error, of the value and of the value kept near the step's first."""

    clip_ratio: float | None
    aggregation: Formula = field(default_factory=lambda: Formula(token_mean))
    needs: ClassVar[frozenset[Output]] = frozenset({"values"})
    whole_groups: ClassVar[bool] = False

    def weights(self, batch: Batch) -> Tensor:
        return self.aggregation(batch=batch)

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        values, old, reach = outputs["values"], batch["values"], self.clip_ratio or torch.inf
        plain = (values - batch["returns"]).square()
        clipped = (values.clamp(old - reach, old + reach) - batch["returns"]).square()
        return {"loss": torch.maximum(plain, clipped) / 2, "clip_fraction": clipped > plain}

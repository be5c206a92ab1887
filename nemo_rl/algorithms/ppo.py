"""PPO (Schulman et al. 2017): a critic predicts each token's return, and the policy moves towards what beats it.

    reward of each token -= coeff * KL(policy || reference)              kl_reward.py
    A, returns  = GAE(rewards, the critic's values)                      advantages/formulas.py: gae
    critic loss = (value - return)^2 / 2, clipped                        ValueLoss, below
    ratio       = policy(token) / policy before the step(token)
    policy loss = -min(ratio * A, clip(ratio, 1 - eps, 1 + eps) * A)     losses/surrogates.py: ppo_clip

The KL can be a term of the loss instead, as in grpo.py, and any of the surrogates can take the place of the clip.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from nemo_rl.algorithms.losses.aggregation import token_mean
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.batch import Batch
from nemo_rl.metrics import Metrics
from nemo_rl.models.policy.interface import Loss, Output, Outputs

if TYPE_CHECKING:
    from nemo_rl.runtime.rl.run import PPORun


def ppo(run: "PPORun") -> None:
    """Train the critic and the policy with PPO. The run logs, validates and saves between the steps."""
    value_loss = ValueLoss(run.options.value_clip_ratio, run.loss.aggregation)
    for step in run.steps():
        batch = run.sample()
        batch = run.add_logprobs(batch, run.loss)
        batch = run.add_values(batch)
        # This adds the critic's targets too, as the column `returns`.
        batch = run.add_advantages(batch, run.estimator)

        run.log(critic_fit(batch))
        for minibatch in run.critic_minibatches(batch):
            run.log(run.critic.train(minibatch, value_loss), prefix="value_")
        if step > run.options.critic_warmup:
            for minibatch in run.minibatches(batch, run.loss):
                run.log(run.policy.train(minibatch, run.loss))
        run.sync_weights()
        # Otherwise they would stay in memory beside the next step's.
        del batch, minibatch


@dataclass(frozen=True)
class ValueLoss(Loss):
    """The critic's loss: half the squared error of its value, or of that value clipped, whichever is larger.

    Args:
        clip_ratio: How far the value may move from the batch's column `values`. None does not clip.
        aggregation: How the tokens are weighted. The default is their mean.
    """

    clip_ratio: float | None
    aggregation: Formula = field(default_factory=lambda: Formula(token_mean))
    needs: ClassVar[frozenset[Output]] = frozenset({"values"})

    def weights(self, batch: Batch) -> Tensor:
        return self.aggregation(batch=batch)

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        values = outputs["values"]
        reach = self.clip_ratio or torch.inf
        clipped_values = values.clamp(batch["values"] - reach, batch["values"] + reach)
        error = (values - batch["returns"]).square()
        clipped_error = (clipped_values - batch["returns"]).square()
        return {"loss": torch.maximum(error, clipped_error) / 2, "clip_fraction": clipped_error > error}


def critic_fit(batch: Batch) -> Metrics:
    """Measure how well the batch's `values` predict its `returns`."""
    values = batch["values"][batch["trained"]]
    returns = batch["returns"][batch["trained"]]
    metrics = {"value_mean": float(values.mean())}
    variance = float(returns.var(correction=0))
    if variance:  # else there is none to explain
        metrics["explained_variance"] = 1 - float((returns - values).var(correction=0)) / variance
    return metrics

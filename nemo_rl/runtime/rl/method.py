"""What an RL algorithm gives the loop."""

from dataclasses import dataclass
from importlib import import_module

import torch

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.kl_reward import KLReward
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.batch import Batch, Sample
from nemo_rl.config.run import RunConfig
from nemo_rl.models.policy.interface import Loss


@dataclass(frozen=True)
class Method:
    estimator: Estimator  # from rewards to advantages
    loss: PolicyGradientLoss  # from advantages to the policy's gradient
    kl_reward: KLReward | None = None  # lowers the rewards first
    value_loss: Loss | None = None  # with one, there is a critic
    first_update: int = 1  # the step from which the policy is trained

    @staticmethod
    def of(config: RunConfig) -> "Method":
        """As the file of the config's algorithm defines it."""
        method: Method = import_module(f"nemo_rl.algorithms.{config.algorithm}").method(config)
        estimator, scopes = method.estimator.formula, {part.reward_scope for part in config.rl.env.parts.values()}
        if estimator.custom and method.needs_greedy_rewards and scopes - {"response"}:
            raise estimator.fault("asks for `greedy_rewards`, which a reward of groups or batches cannot give.")
        return method

    @property
    def needs_a_reference(self) -> bool:
        return bool(self.kl_reward) or "kl" in self.loss.needs or self.loss.reads_the_reference

    @property
    def reads_the_reference(self) -> bool:
        """Whether a batch needs the column `reference_logprobs`."""
        return self.loss.reads_the_reference or bool(self.kl_reward and "kl" not in self.kl_reward.needs)

    @property
    def needs_greedy_rewards(self) -> bool:
        return "greedy_rewards" in self.estimator.formula.reads

    @property
    def contents(self) -> dict[str, str]:
        """What a checkpoint must agree with."""
        parts = {"estimator": self.estimator.formula.custom, "loss": self.loss.surrogate.custom}
        return {f"the {name}'s hash": custom.code.fingerprint for name, custom in parts.items() if custom}

    def try_out(self) -> None:
        """Run the user's own functions on a made-up step, so that their mistakes show before a model loads."""
        estimator, surrogate = self.estimator.formula, self.loss.surrogate
        if estimator.custom and "values" in estimator.reads and not self.value_loss:
            raise estimator.fault("asks for `values`, which need the critic of `nemo-rl ppo`.")
        has = {"reference_logprobs": self.reads_the_reference, "teacher_logprobs": self.loss.teacher_coeff}
        columns = [name for name, is_there in (has | {"values": self.value_loss}).items() if is_there]
        batch = self.estimator(_made_up_step(["sampler_logprobs", *columns])).trained_only()
        logprobs = batch["sampler_logprobs"].mul(1.1).requires_grad_()
        terms = self.loss.terms(batch, dict.fromkeys(self.loss.needs, logprobs)) if surrogate.custom else None
        if terms and not terms["loss"].requires_grad:
            raise surrogate.fault("gave a loss without a gradient. It must depend on `logprobs`, `ratio` or `entropy`.")


def _made_up_step(columns: list[str]) -> Batch:
    def sample(index: int) -> Sample:
        length, reward = 3 + index % 3, float(index % 3 == 0)
        scalars = {"reward": reward, "score": reward, "greedy_reward": 0.5, "version": 0, "masked": 0}
        return Sample([0] * length, [False] + [True] * (length - 1), index // 4, index, scalars=scalars)

    batch = Batch.from_samples([sample(index) for index in range(8)])
    logprobs = -torch.linspace(0.1, 2, len(batch["tokens"]))
    return batch.with_columns(**dict.fromkeys(columns, logprobs))

"""The estimator and the loss that a config describes. The plan builds them once, before any model loads."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

from nemo_rl.algorithms import dpo, kto, rm, sft
from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.kl_reward import KLReward
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.algorithms.losses.reference_free import CPOLoss, ORPOLoss, SimPOLoss
from nemo_rl.batch import Batch, Sample
from nemo_rl.config.rl import PPOConfig, RLConfig
from nemo_rl.config.section import Section
from nemo_rl.config.supervised import DPOConfig, KTOConfig, RMConfig, SFTConfig
from nemo_rl.errors import UserError
from nemo_rl.models.policy.interface import Loss

_REFERENCE_FREE = {"simpo": SimPOLoss, "cpo": CPOLoss, "orpo": ORPOLoss}


@dataclass(frozen=True)
class RLObjective:
    """How GRPO, PPO or distillation turns rewards into a gradient."""

    estimator: Estimator  # from rewards to advantages
    loss: PolicyGradientLoss  # from advantages to the policy's gradient
    kl_reward: KLReward | None  # lowers the rewards first
    has_a_critic: bool
    first_update: int  # the step from which the policy is trained
    inner_parts: tuple[str, ...] = ()  # those of the estimator's rewards that only a reward's result can name

    @classmethod
    def from_config(cls, options: RLConfig, algorithm: str, max_new_tokens: int | None) -> "RLObjective":
        advantage = options.advantage.model_copy(update={"parts": options.reward_parts or options.advantage.parts})
        objective = cls(
            estimator=Estimator.from_config(advantage, algorithm),
            loss=PolicyGradientLoss.from_config(options, algorithm, max_new_tokens),
            kl_reward=KLReward.from_config(options.kl_reward),
            has_a_critic=isinstance(options, PPOConfig),
            first_update=options.critic_warmup + 1 if isinstance(options, PPOConfig) else 1,
            inner_parts=tuple(name for name in options.reward_parts if name not in options.env.rewards),
        )
        estimator = objective.estimator.formula
        scores_groups = any(part.reward_scope != "response" for part in options.env.parts.values())
        if estimator.custom and objective.needs_greedy_rewards and scores_groups:
            raise estimator.fault("asks for `greedy_rewards`, which a reward of groups or batches cannot give.")
        return objective

    @property
    def needs_a_reference(self) -> bool:
        return bool(self.kl_reward) or "kl" in self.loss.needs or "reference" in self.loss.compares_with

    @property
    def needs_greedy_rewards(self) -> bool:
        return "greedy_rewards" in self.estimator.formula.reads

    @property
    def fingerprints(self) -> dict[str, str]:
        """Return the hashes of the user's own functions, which a checkpoint must agree with."""
        return _fingerprints(estimator=self.estimator.formula, loss=self.loss.surrogate)

    def require_reward_parts(self, metrics: Collection[str]) -> None:
        """Refuse a part in `advantage.parts` that is not among the metrics which the rewards gave."""
        given = sorted(name.removeprefix("reward/") for name in metrics if name.startswith("reward/"))
        for name in self.inner_parts:
            if name not in given:
                raise UserError(
                    f"advantage.parts: the reward has no part {name!r}. It has: {', '.join(given) or 'none'}."
                )

    def try_out(self) -> None:
        """Run the user's own functions on a made-up step, so that their mistakes show before a model loads."""
        estimator = self.estimator.formula
        if estimator.custom and "values" in estimator.reads and not self.has_a_critic:
            raise estimator.fault("asks for `values`, which need the critic of `nemo-rl ppo`.")
        columns = ["sampler_logprobs", *(f"{model}_logprobs" for model in self.loss.compares_with)]
        if self.kl_reward and self.kl_reward.reads_reference_logprobs:
            columns.append("reference_logprobs")
        if self.has_a_critic:
            columns.append("values")
        if self.estimator.reads_squared_probs:
            columns += ["old_logprobs", "squared_probs"]
        batch = _made_up_batch(columns, group_size=4)
        names = self.estimator.reward_parts or range(len(estimator.options.get("parts", ())) or 1)
        parts = {f"reward/{name}": batch.scalars["reward"] for name in names}
        batch = self.estimator(batch.with_scalars(rejected=torch.zeros(len(batch)), **parts))
        _try_loss(self.loss, self.loss.surrogate, batch, "`logprobs`, `ratio` or `entropy`")


@dataclass(frozen=True)
class SupervisedObjective:
    """What SFT, DPO, KTO or a reward model reads in a row, and its loss."""

    loss: Loss
    custom: Formula | None  # the user's function within the loss
    reads: Literal["demonstrations", "pairs", "labelled responses"]
    target: Literal["all", "last", "every_token", "score"]  # as in `sft.train_on`, or a classifier's score

    @classmethod
    def from_config(cls, options: SFTConfig | DPOConfig | KTOConfig | RMConfig) -> "SupervisedObjective":
        if isinstance(options, SFTConfig):
            custom = Formula.of_user(options.loss, "sft.loss", sft.INPUTS)
            loss: Loss = sft.CustomTokenLoss(custom) if custom else sft.NegativeLogLikelihood()
            if options.teacher.is_set:
                loss = _with_options(sft.DistillationLoss, options.teacher)
            return cls(loss, custom, reads="demonstrations", target=options.train_on)
        if isinstance(options, DPOConfig):
            if reference_free := _REFERENCE_FREE.get(options.preference_loss):
                return cls(_with_options(reference_free, options), None, reads="pairs", target="all")
            custom = Formula.of_user(options.loss, "dpo.loss", dpo.INPUTS)
            return cls(_with_options(dpo.DPOLoss, options, custom=custom), custom, reads="pairs", target="all")
        if isinstance(options, KTOConfig):
            return cls(_with_options(kto.KTOLoss, options), None, reads="labelled responses", target="all")
        custom = Formula.of_user(options.loss, "rm.loss", rm.INPUTS)
        return cls(rm.BradleyTerryLoss(options.center_coeff, custom), custom, reads="pairs", target="score")

    @property
    def fingerprints(self) -> dict[str, str]:
        """Return the hash of the user's own loss, which a checkpoint must agree with."""
        return _fingerprints(loss=self.custom)

    def try_out(self) -> None:
        """Run the user's own loss on a made-up batch, so that its mistakes show before a model loads."""
        if self.custom:
            batch = _made_up_batch(["reference_logprobs"], group_size=2 if self.reads == "pairs" else 1)
            _try_loss(
                self.loss, self.custom, batch, "the model's scores" if self.target == "score" else "its log-probs"
            )


def _with_options(kind: Any, options: Section, **others: Any) -> Loss:
    """Build a loss from the options that have the names of its fields."""
    names = [field.name for field in fields(kind) if field.name not in others]
    return kind(**{name: getattr(options, name) for name in names}, **others)


def _fingerprints(**formulas: Formula | None) -> dict[str, str]:
    return {f"the {name}'s hash": own.custom.code.fingerprint for name, own in formulas.items() if own and own.custom}


def _try_loss(loss: Loss, formula: Formula, batch: Batch, inputs: str) -> None:
    if not formula.custom:
        return
    batch = batch.trained_only()
    output = torch.linspace(-0.2, -2.2, len(batch["tokens"]), requires_grad=True)
    terms = loss.terms(batch, dict.fromkeys(loss.needs, output))
    if not terms.get("preference_loss", terms["loss"]).requires_grad:
        raise formula.fault(f"gave a loss without a gradient. It must depend on {inputs}.")


def _made_up_batch(columns: list[str], group_size: int) -> Batch:
    samples = []
    for index in range(8):
        length = 3 + index % 3
        reward = float(index % 3 == 0)
        scalars = {"reward": reward, "score": reward, "greedy_reward": 0.5, "version": 0, "masked": 0}
        scalars["side"] = index % 2
        trained = [False] + [True] * (length - 1)
        samples.append(Sample([0] * length, trained, group=index // group_size, episode=index, scalars=scalars))
    batch = Batch.from_samples(samples)
    logprobs = -torch.linspace(0.1, 2, len(batch["tokens"]))
    return batch.with_columns(**dict.fromkeys(columns, logprobs))

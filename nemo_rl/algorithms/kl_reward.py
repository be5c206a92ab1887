"""The KL divergence from the reference, as a cost in each token's reward."""

from nemo_rl.algorithms.losses.penalties import estimate_kl
from nemo_rl.batch import Batch
from nemo_rl.config.objective import KLRewardConfig
from nemo_rl.metrics import Metrics
from nemo_rl.models.policy.interface import Output, Outputs


class KLReward:
    def __init__(self, options: KLRewardConfig) -> None:
        self._options = options
        self._coeff = options.coeff

    @classmethod
    def of(cls, options: KLRewardConfig) -> "KLReward | None":
        return cls(options) if options.coeff else None

    @property
    def needs(self) -> tuple[Output, ...]:
        """Of the policy."""
        return ("logprobs", "kl") if self._options.estimator == "full" else ("logprobs",)

    def charge(self, batch: Batch, outputs: Outputs) -> tuple[Batch, Metrics]:
        """Lower the rewards, and adapt the coefficient for the next step (Ziegler et al. 2019)."""
        name, coeff, old_logprobs = self._options.estimator, self._coeff, outputs["logprobs"]
        every = outputs["kl"] if name == "full" else estimate_kl(name, old_logprobs - batch["reference_logprobs"])
        every = every.where(batch["trained"], 0)
        firsts = [samples[0] for samples in batch.episodes()]
        sums, counts = batch.sum_per_episode(every)[firsts], batch.sum_per_episode(batch["trained"].long())[firsts]
        kl = float((sums / counts)[counts > 0].mean())
        if target := self._options.target:
            self._coeff *= 1 + min(max(kl / target - 1, -0.2), 0.2) * len(firsts) / self._options.horizon
        earned = batch.columns.get("token_rewards", 0) - coeff * every
        charged = batch.with_columns(old_logprobs=old_logprobs, token_rewards=earned)
        total = batch.scalars["reward"] - coeff * batch.sum_per_episode(every.double())
        return charged.with_scalars(reward=total), {"reward_kl": kl, "reward_kl_coeff": coeff}

    def state_dict(self) -> dict[str, float]:
        return {"coeff": self._coeff, "start": self._options.coeff}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if state.get("start") == self._options.coeff:  # else the user has chosen another
            self._coeff = state["coeff"]

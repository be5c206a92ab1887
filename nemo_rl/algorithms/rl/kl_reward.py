"""The KL divergence from the initial model, as a cost in each token's reward."""

from nemo_rl.batch import Batch
from nemo_rl.config.rl import KLRewardConfig
from nemo_rl.metrics import Metrics


class KLReward:
    def __init__(self, options: KLRewardConfig) -> None:
        self._options = options
        self._coeff = options.coeff

    def charge(self, batch: Batch) -> tuple[Batch, Metrics]:
        """Add the column `token_rewards`, and adapt the coefficient for the next step (Ziegler et al. 2019)."""
        log_ratios = (batch["old_logprobs"] - batch["reference_logprobs"]).where(batch["trained"], 0)
        counts = batch.sum_per_sample(batch["trained"].long())
        kl, coeff = float((batch.sum_per_sample(log_ratios) / counts)[counts > 0].mean()), self._coeff
        if target := self._options.target:
            self._coeff *= 1 + min(max(kl / target - 1, -0.2), 0.2) * len(batch) / self._options.horizon
        return batch.with_columns(token_rewards=-coeff * log_ratios), {"reward_kl": kl, "reward_kl_coeff": coeff}

    def state_dict(self) -> dict[str, float]:
        return {"coeff": self._coeff, "start": self._options.coeff}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if state.get("start") == self._options.coeff:  # else the user has chosen another
            self._coeff = state["coeff"]

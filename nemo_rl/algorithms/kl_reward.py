"""The KL divergence from the reference, as a penalty in each token's reward."""

from nemo_rl.algorithms.losses.penalties import estimate_kl
from nemo_rl.batch import Batch
from nemo_rl.config.objective import KLRewardConfig
from nemo_rl.metrics import Metrics
from nemo_rl.models.policy.interface import Output, Outputs

_LARGEST_ERROR = 0.2  # of the adaptive coefficient's controller, as in Ziegler et al. 2019


class KLReward:
    """Lowers rewards by `coeff` times the KL divergence. With a `target`, the coefficient adapts at each step."""

    def __init__(self, options: KLRewardConfig) -> None:
        self._options = options
        self._coeff = options.coeff

    @classmethod
    def from_config(cls, options: KLRewardConfig) -> "KLReward | None":
        return cls(options) if options.coeff else None

    @property
    def reads_reference_logprobs(self) -> bool:
        """Whether it estimates the divergence from the sampled tokens, rather than over the whole vocabulary."""
        return self._options.estimator != "full"

    @property
    def needs(self) -> tuple[Output, ...]:
        """The policy's outputs that `penalize` reads."""
        return ("logprobs",) if self.reads_reference_logprobs else ("logprobs", "kl")

    def penalize(self, batch: Batch, outputs: Outputs) -> tuple[Batch, Metrics]:
        """Return the batch with lowered rewards and the policy's `old_logprobs`, and the metrics of the penalty."""
        if self.reads_reference_logprobs:
            token_kl = estimate_kl(self._options.estimator, outputs["logprobs"] - batch["reference_logprobs"])
        else:
            token_kl = outputs["kl"]
        token_kl = token_kl.where(batch["trained"], 0)

        first_samples = [samples[0] for samples in batch.episodes()]
        sums = batch.sum_per_episode(token_kl)[first_samples]
        counts = batch.sum_per_episode(batch["trained"].long())[first_samples]
        mean_kl = float((sums / counts)[counts > 0].mean())
        metrics = {"reward_kl": mean_kl, "reward_kl_coeff": self._coeff}

        token_rewards = batch.columns.get("token_rewards", 0) - self._coeff * token_kl
        rewards = batch.scalars["reward"] - self._coeff * batch.sum_per_episode(token_kl.double())
        batch = batch.with_columns(old_logprobs=outputs["logprobs"], token_rewards=token_rewards)
        self._adapt(mean_kl, episodes=len(first_samples))
        return batch.with_scalars(reward=rewards), metrics

    def state_dict(self) -> dict[str, float]:
        return {"coeff": self._coeff, "start": self._options.coeff}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if state.get("start") == self._options.coeff:  # else the user has chosen another
            self._coeff = state["coeff"]

    def _adapt(self, mean_kl: float, episodes: int) -> None:
        if self._options.target:
            error = min(max(mean_kl / self._options.target - 1, -_LARGEST_ERROR), _LARGEST_ERROR)
            self._coeff *= 1 + error * episodes / self._options.horizon

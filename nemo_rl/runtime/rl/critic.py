"""The model that predicts each token's return."""

from dataclasses import dataclass

from nemo_rl.batch import Batch
from nemo_rl.config.run import RunConfig
from nemo_rl.metrics import Metrics, combine
from nemo_rl.models.policy.interface import Loss
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.lifecycle.schedule import minibatches
from nemo_rl.runtime.lifecycle.supervisor import Run
from nemo_rl.seeds import derive_seed


@dataclass(frozen=True)
class Critic:
    model: Policy
    loss: Loss
    config: RunConfig

    def annotate(self, batch: Batch) -> Batch:
        return batch.with_columns(**self.model.forward(batch, "values"))

    def train(self, batch: Batch, step: int, run: Run) -> Metrics:
        options = self.config.ppo.critic
        rate = run.learning_rate(self.config.ppo.value_learning_rate, options, step)
        size, seed = options.global_batch_size or len(batch), derive_seed(self.config.seed, "critic updates", step)
        updates = minibatches(
            batch, size, options.num_epochs_per_step, seed if self.config.ppo.shuffle_updates else None
        )
        results = combine(self.model.train(batch.select(samples), self.loss, rate) for samples in updates)
        del results["skipped_samples"]
        values, returns = (batch[name][batch["trained"]] for name in ("values", "returns"))
        metrics = {
            f"value_{k}": v for k, v in (results | {"learning_rate": rate, "mean": float(values.mean())}).items()
        }
        if variance := float(returns.var(correction=0)):  # else there is none to explain
            metrics["explained_variance"] = 1 - float((returns - values).var(correction=0)) / variance
        return metrics

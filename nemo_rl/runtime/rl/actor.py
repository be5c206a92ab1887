"""The policy's updates on one step's samples."""

from dataclasses import dataclass

from nemo_rl.batch import Batch
from nemo_rl.metrics import Metrics, combine
from nemo_rl.models.policy.policy import Policy, weigh
from nemo_rl.runtime.lifecycle.schedule import minibatches
from nemo_rl.runtime.lifecycle.supervisor import Run
from nemo_rl.runtime.rl.method import Method
from nemo_rl.seeds import derive_seed


@dataclass(frozen=True)
class Actor:
    model: Policy
    method: Method
    update_size: int

    def train(self, batch: Batch, step: int, run: Run) -> Metrics:
        options, loss, results = run.config.rl, self.method.loss, []
        rate = run.learning_rate(options.learning_rate, options, step, self.method.first_update)
        seed = derive_seed(run.config.seed, "updates", step)
        batch = batch.with_columns(trained=batch["trained"] & batch.spread(batch.scalars["masked"] == 0))
        updates = minibatches(
            batch, self.update_size, options.num_epochs_per_step, seed if options.shuffle_updates else None
        )
        batch = self._with_old_logprobs(batch, updates)
        for index, samples in enumerate(updates):
            update = batch.select(samples)
            if loss.chooser:
                now = self.model.forward(update, "logprobs")["logprobs"] if index else update["old_logprobs"]
                update = loss.with_chosen(update, now, derive_seed(seed, index))
            results.append(self.model.train(update, loss, rate))
        return combine(results) | {"learning_rate": rate}

    def _with_old_logprobs(self, batch: Batch, updates: list[list[int]]) -> Batch:
        """A lone update takes them from its own pass, and samples that no update runs need none."""
        loss = self.method.loss
        if "old_logprobs" in batch.columns or (len(updates) == 1 and not loss.chooser):
            return batch
        needed = sorted({samples[i] for samples in updates for i in weigh(batch.select(samples), loss)[1]})
        outputs = self.model.forward(batch, "logprobs", only=None if loss.chooser else needed)
        return batch.with_columns(old_logprobs=outputs["logprobs"])

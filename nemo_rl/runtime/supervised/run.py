"""The methods with which a loop for SFT, DPO, KTO or a reward model is written."""

from nemo_rl.batch import Batch
from nemo_rl.config.training import TrainingConfig
from nemo_rl.metrics import timed
from nemo_rl.models.policy.interface import Loss
from nemo_rl.runtime.run import Run
from nemo_rl.runtime.supervised.workload import SupervisedWorkload


class SupervisedRun(Run):
    """A run of SFT, DPO, KTO or a reward model, which trains on the rows of its data."""

    _workload: SupervisedWorkload

    @property
    def options(self) -> TrainingConfig:
        """The config's section of this algorithm, such as `sft`."""
        return self._supervisor.settings.training

    @property
    def loss(self) -> Loss:
        """The loss that the config describes. Validation reports this one."""
        return self._workload.setup.loss

    def next_batch(self) -> Batch:
        """Return the next `global_batch_size` rows of the data. Each row is a group of the batch.

        In DPO and reward models a row is a pair. In KTO the batch is one from `with_mismatches`. If `run.loss` compares
        with the reference, the batch has the column `reference_logprobs`. Those are computed as the run starts, for one
        batch in each step. Further batches get theirs as in `add_logprobs`.
        """
        workload = self._workload
        examples = workload.setup.examples
        with timed(workload.metrics.times, "data"):
            rows = workload.setup.order.next_step()
            if "reference" in self.loss.compares_with:
                examples.add_reference([rows], workload.reference_logprobs)
            batch = examples.batch(rows)
        self._supervisor.profiler.dump(workload.step, batch)
        own = batch.select(batch.scalars["mismatched"] == 0) if examples.mismatch_length else batch
        observed = workload.metrics.observed
        observed["tokens"] = observed.get("tokens", 0) + own.num_tokens
        observed["trained_tokens"] = observed.get("trained_tokens", 0) + int(own["trained"].sum())
        return batch

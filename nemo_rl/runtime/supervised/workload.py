"""The model and the rows of a supervised run."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.data.order import Order
from nemo_rl.metrics import Metrics, by_dataset, timed
from nemo_rl.models.names import without_copies
from nemo_rl.models.origin import identity
from nemo_rl.models.policy.divergence import Divergence
from nemo_rl.models.policy.interface import Loss
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.lifecycle.supervisor import Supervisor
from nemo_rl.runtime.lifecycle.workload import Workload
from nemo_rl.runtime.observing.processes import Workers
from nemo_rl.runtime.plan.model import ModelPlan
from nemo_rl.runtime.supervised.examples import Examples

_VALIDATION_ROWS = 256  # in one call


@dataclass(frozen=True)
class SupervisedSetup:
    """All that a supervised run settles before it starts any worker."""

    model: ModelPlan
    loss: Loss
    precision: str
    examples: Examples
    val_examples: Examples
    order: Order
    update_size: int  # in rows, or in packs of them
    divergence: Divergence | None  # from the teacher, if there is one


class SupervisedWorkload(Workload):
    def __init__(self, supervisor: Supervisor, setup: SupervisedSetup, start_model: Callable[[str], Policy]) -> None:
        """`start_model` loads the model of a role, `policy`, `reference` or `teacher`."""
        super().__init__(supervisor, setup.model, start_model("policy"))
        self.setup = setup
        self._start_model = start_model
        self._reference: Policy | None = None
        if setup.divergence:
            self.teacher = start_model("teacher")
            self.policy.compare("teacher_kl", self.teacher, setup.divergence)
        self._start_times = Metrics()  # which are logged with the first step
        if "reference" in setup.loss.compares_with:
            self._compute_reference()

    @property
    def models(self) -> dict[str, Policy]:
        return {"policy": self.policy}

    @property
    def workers(self) -> Workers:
        return {"policy": self.policy.workers}

    @property
    def devices(self) -> int:
        return len(self.policy.workers)

    def with_reference_logprobs(self, batch: Batch, loss: Loss) -> Batch:
        if "reference_logprobs" in batch.columns:  # the run's own rows have had it since the start
            return batch
        with timed(self.metrics.times, "logprobs"):
            return batch.with_columns(reference_logprobs=self.reference_logprobs(batch, loss.whole_groups))

    def reference_logprobs(self, batch: Batch, whole_groups: bool = True) -> Tensor:
        """Return the initial model's log-probs of samples that the run could not foresee. Only a user's loop asks."""
        if self.policy.recipe.lora.rank:
            return self.policy.forward(batch, "logprobs", adapted=False, whole_groups=whole_groups)["logprobs"]
        if self._reference is None:
            self._reference = self._start_model("reference")
        return self._reference.forward(batch, "logprobs", whole_groups=whole_groups)["logprobs"]

    def end_step(self) -> Metrics:
        metrics = self._start_times | super().end_step()
        self._start_times = Metrics()
        metrics.pop("train/skipped_samples", None)  # these losses skip none
        return metrics

    def validate(self, step: int) -> Metrics:
        examples = self.setup.val_examples
        loss = self.setup.loss
        parts = []
        for rows in self._validation_batches():
            batch = examples.batch(rows)
            # The loss is a mean over responses or over tokens, and the batches are weighted to match.
            weight = len(examples.sides(rows)) if loss.whole_groups else int(batch["trained"].sum())
            parts.append((rows, weight, self.policy.evaluate(batch, loss)))

        def mean(some: list[tuple[list[int], int, Metrics]]) -> Metrics:
            total = sum(weight for _, weight, _ in some)
            means = {key: sum(weight * metrics[key] for _, weight, metrics in some) / total for key in some[0][2]}
            return means | {"count": sum(len(rows) for rows, _, _ in some)}

        return by_dataset(parts, [examples.records[rows[0]].dataset for rows, _, _ in parts], mean)

    def state_dict(self) -> dict[str, Any]:
        return {"order": self.setup.order.state_dict(), "update_size": self.setup.update_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.setup.order.load_state_dict(state["order"])

    def save(self, folder: Path) -> None:
        super().save(folder)
        for file, examples in self._reference_files().items():
            if examples.reference:
                examples.save_reference(folder / file, self._describe_reference(examples))

    def _compute_reference(self) -> None:
        """Compute the reference's log-probs of all the rows to come.

        Before any update or checkpoint the policy is the reference, so no second model is loaded for them. Its adapter
        is off, because one from `lora.init_from` already changes it.
        """

        def logprobs(batch: Batch) -> Tensor:
            return self.policy.forward(batch, "logprobs", adapted=False, whole_groups=True)["logprobs"]

        order = self.setup.order
        resumed = self.supervisor.resumed
        if resumed:
            for file, examples in self._reference_files().items():
                examples.load_reference(resumed.folder / file, self._describe_reference(examples))
        initial = order.state_dict()
        steps = self.supervisor.console.track("Reference log-probs", self.supervisor.steps)
        try:
            with timed(self._start_times, "reference"):
                if resumed:
                    order.load_state_dict(resumed.state["order"])
                self.setup.examples.add_reference((order.next_step() for _ in steps), logprobs)
        finally:
            order.load_state_dict(initial)
        self.setup.val_examples.add_reference(self._validation_batches(), logprobs)

    def _reference_files(self) -> dict[str, Examples]:
        setup = self.setup
        return {"reference_train.safetensors": setup.examples, "reference_validation.safetensors": setup.val_examples}

    def _describe_reference(self, examples: Examples) -> str:
        """Name the rows and the model that saved log-probs must be of."""
        name = self.model.recipe.name
        cut = f" cut at {examples.mismatch_length}" if examples.mismatch_length else ""
        return f"{examples.fingerprint}{cut} by {without_copies(name)} ({identity(name)}) in {self.setup.precision}"

    def _validation_batches(self) -> list[list[int]]:
        """Divide the held-out rows into batches, each of one data set."""
        rows: dict[str, list[int]] = {}
        for index, record in enumerate(self.setup.val_examples.records):
            rows.setdefault(record.dataset, []).append(index)
        if self.setup.val_examples.mismatch_length:
            # In a file, a prompt's responses often follow each other, and would then be no mismatch for it.
            for own in rows.values():
                random.Random(0).shuffle(own)
        return [own[i : i + _VALIDATION_ROWS] for own in rows.values() for i in range(0, len(own), _VALIDATION_ROWS)]

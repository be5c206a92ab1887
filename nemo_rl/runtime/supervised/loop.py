"""The supervised loop: one update per step. Algorithms differ in the rows and the loss that they give it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.data.order import Order
from nemo_rl.metrics import Metrics, by_dataset, prefixed, timed
from nemo_rl.models.names import without_copies
from nemo_rl.models.origin import identity
from nemo_rl.models.policy.interface import Loss
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.lifecycle.supervisor import Run
from nemo_rl.runtime.observing.processes import Workers
from nemo_rl.runtime.plan.model import ModelPlan
from nemo_rl.runtime.supervised.examples import Examples

_VALIDATION_ROWS = 256  # in one call


@dataclass(frozen=True)
class SupervisedLoop:
    run: Run
    model: ModelPlan
    policy: Policy
    loss: Loss
    examples: Examples
    val_examples: Examples
    order: Order
    update_size: int
    first_metrics: Metrics  # logged with the next step

    def step(self, step: int) -> Metrics:
        options, times = self.run.config.training, dict(self.first_metrics if step == self.run.steps.start else {})
        with timed(times, "data"):
            batch = self.examples.batch(self.order.next_step())
        self.run.profiler.dump(step, batch)
        rate = self.run.learning_rate(options.learning_rate, options, step)
        with timed(times, "train"):
            metrics = self.policy.train(batch, self.loss, rate) | {"learning_rate": rate}
        del metrics["skipped_samples"]
        counts = {"tokens": len(batch["tokens"]), "trained_tokens": int(batch["trained"].sum())}
        return prefixed("train", metrics | counts) | times

    def validate(self, step: int) -> Metrics:
        parts = []
        for rows in self._validation_batches():
            batch = self.val_examples.batch(rows)
            # The loss is a mean over pairs or over tokens, and the batches are weighed to match.
            weight = len(rows) if self.loss.whole_groups else int(batch["trained"].sum())
            parts.append((rows, weight, self.policy.evaluate(batch, self.loss)))

        def mean(some: list[tuple[list[int], int, Metrics]]) -> Metrics:
            total = sum(weight for _, weight, _ in some)
            means = {key: sum(weight * metrics[key] for _, weight, metrics in some) / total for key in some[0][2]}
            return means | {"count": sum(len(rows) for rows, _, _ in some)}

        return by_dataset(parts, [self.val_examples.records[rows[0]].dataset for rows, _, _ in parts], mean)

    def prepare_reference(self) -> None:
        """Before any update or checkpoint, the policy is the reference. So no second model is ever loaded."""

        def logprobs(batch: Batch) -> Tensor:
            return self.policy.forward(batch, "logprobs", whole_groups=True)["logprobs"]

        if resumed := self.run.resumed:
            for name, examples in self._parts().items():
                examples.load_reference(resumed.folder / f"reference_{name}.safetensors", self._contents(examples))
        fresh, steps = self.order.state_dict(), self.run.console.track("Reference log-probs", self.run.steps)
        try:
            with timed(self.first_metrics, "reference"):
                if resumed:
                    self.order.load_state_dict(resumed.state["order"])
                self.examples.add_reference((self.order.next_step() for _ in steps), logprobs)
        finally:
            self.order.load_state_dict(fresh)
        self.val_examples.add_reference(self._validation_batches(), logprobs)

    @property
    def models(self) -> dict[str, Policy]:
        return {"policy": self.policy}

    @property
    def workers(self) -> Workers:
        return {"policy": self.policy.workers}

    @property
    def devices(self) -> int:
        return len(self.policy.workers)

    def state_dict(self) -> dict[str, Any]:
        return {"order": self.order.state_dict(), "update_size": self.update_size}

    def save(self, folder: Path) -> None:
        self.model.save(folder)
        for name, examples in self._parts().items():
            if examples.reference:
                examples.save_reference(folder / f"reference_{name}.safetensors", self._contents(examples))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.order.load_state_dict(state["order"])

    def _parts(self) -> dict[str, Examples]:
        return {"train": self.examples, "validation": self.val_examples}

    def _contents(self, examples: Examples) -> str:
        name = self.model.recipe.name
        model = f"{without_copies(name)} ({identity(name)})"
        return f"{examples.fingerprint} by {model} in {self.run.config.policy.precision}"

    def _validation_batches(self) -> list[list[int]]:
        """Each is of one data set."""
        rows: dict[str, list[int]] = {}
        for index, record in enumerate(self.val_examples.records):
            rows.setdefault(record.dataset, []).append(index)
        return [own[i : i + _VALIDATION_ROWS] for own in rows.values() for i in range(0, len(own), _VALIDATION_ROWS)]

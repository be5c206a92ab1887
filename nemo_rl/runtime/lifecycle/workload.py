"""What a run's steps act on: its models on their workers, and its position in the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

from nemo_rl.batch import Batch
from nemo_rl.metrics import Metrics, combine, prefixed
from nemo_rl.models.policy.interface import Loss
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.lifecycle.supervisor import Supervisor
from nemo_rl.runtime.observing.processes import Workers
from nemo_rl.runtime.plan.model import ModelPlan


class StepMetrics:
    """The metrics of the step in progress."""

    def __init__(self) -> None:
        self.observed = Metrics()  # by the library
        self.logged: list[Metrics] = []  # by the loop, which wins where both have a name
        self.times = Metrics()

    def collect(self) -> Metrics:
        return prefixed("train", self.observed | combine(self.logged)) | self.times


class Workload(ABC):
    """The RL and the supervised algorithms each have a subclass. It lasts as long as its workers do."""

    def __init__(self, supervisor: Supervisor, model: ModelPlan, policy: Policy, first_update: int = 1) -> None:
        self.supervisor = supervisor
        self.model = model
        self.policy = policy
        self.teacher: Policy | None = None
        self.step = 0  # the one in progress
        self.metrics = StepMetrics()
        # To be called once the models have had all of a step's updates, before something that may fail.
        self.on_updated: Callable[[], None] = lambda: None
        self._first_update = first_update
        self._training_seconds = 0.0  # the policy's, before this step

    @property
    @abstractmethod
    def models(self) -> dict[str, Policy]:
        """The models whose weights change, by role."""

    @property
    @abstractmethod
    def workers(self) -> Workers:
        """The groups of workers, by the role whose devices they are on."""

    @property
    @abstractmethod
    def devices(self) -> int:
        """How many devices all the roles have together."""

    @abstractmethod
    def with_reference_logprobs(self, batch: Batch, loss: Loss) -> Batch:
        """Return the batch with the column `reference_logprobs`, and count the time that this takes."""

    @abstractmethod
    def validate(self, step: int) -> Metrics:
        """Score the policy on the held-out rows."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return the state that is small enough for the checkpoint's manifest."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def save(self, folder: Path) -> None:
        """Write what is in neither the state nor a model's weights."""
        self.model.save(folder)

    def begin_step(self, step: int) -> None:
        """Set the step's learning rate, and start its metrics."""
        options = self.supervisor.settings.training
        self.step = step
        self.metrics = StepMetrics()
        self.policy.learning_rate = self.supervisor.learning_rate(
            options.learning_rate, options, step, self._first_update
        )
        self._training_seconds = self.policy.training_seconds
        for model in self.models.values():
            model.used_learning_rates.clear()

    def end_step(self) -> Metrics:
        """Do what the loop has left undone, and return the step's metrics."""
        if self.policy.used_learning_rates:
            self.metrics.observed["learning_rate"] = mean(self.policy.used_learning_rates)
            self.metrics.times.setdefault("time/train", self.policy.training_seconds - self._training_seconds)
        return self.metrics.collect()

"""The RL loop. Algorithms differ in the method that they give it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.algorithms.advantages import Estimator
from nemo_rl.algorithms.observing.processes import Workers
from nemo_rl.algorithms.rl.critic import Critic
from nemo_rl.algorithms.rl.kl_reward import KLReward
from nemo_rl.algorithms.rl.plan import Plan
from nemo_rl.algorithms.rl.samples import describe_samples
from nemo_rl.algorithms.rl.validation import validate
from nemo_rl.algorithms.roles import Roles
from nemo_rl.algorithms.run import Run
from nemo_rl.algorithms.schedule import minibatches
from nemo_rl.batch import Batch
from nemo_rl.metrics import Metrics, combine, prefixed, timed
from nemo_rl.models.policy.interface import Loss, Outputs
from nemo_rl.models.policy.policy import Policy, weigh
from nemo_rl.rollouts.buffer import Buffer
from nemo_rl.seeds import derive_seed


@dataclass(frozen=True)
class Method:
    estimator: Estimator
    loss: Loss
    value_loss: Loss | None = None  # with one, there is a critic
    kl_reward: KLReward | None = None
    first_update: int = 1  # the step from which the policy is trained


@dataclass(frozen=True)
class RLLoop:
    run: Run
    plan: Plan
    method: Method
    policy: Policy
    reference: Callable[..., Outputs] | None
    critic: Critic | None
    buffer: Buffer
    update_size: int
    roles: Roles

    @property
    def models(self) -> dict[str, Policy]:
        """The reference is not among them: it stays the model that the run began with."""
        return {"policy": self.policy} | ({"critic": self.critic.model} if self.critic else {})

    @property
    def workers(self) -> Workers:
        return self.roles.workers

    @property
    def devices(self) -> int:
        return sum(shape.world_size for shape in self.plan.shapes.values())

    def step(self, step: int) -> Metrics:
        times, rollouts = Metrics(), self.buffer.rollouts
        with rollouts.timing_idleness(times):
            with timed(times, "rollouts"):
                episodes = self.buffer.take(step)
            with timed(times, "logprobs"):
                batch = Batch.from_samples([e.sample(i) for i, e in enumerate(episodes)])
                batch, metrics = self._annotate(batch)
            batch = self.method.estimator(batch)
            self.run.profiler.dump(step, batch)
            if self.critic:
                with timed(times, "critic"):
                    metrics |= self.critic.train(batch, step, self.run)
            if step >= self.method.first_update:
                with timed(times, "train"):
                    metrics |= self._train(batch, step)
            with timed(times, "sync"):
                rollouts.publish(version=step)

        advantages = [float(column[0]) for column in batch.trained_only().split("advantages")]
        rows = [
            rollouts.record(episode) | {"advantage": advantage, "staleness": step - 1 - episode.version}
            for episode, advantage in zip(episodes, advantages, strict=True)
        ]
        self.run.folder.write_rows("rollouts", step, rows)
        return prefixed("train", describe_samples(episodes, step) | metrics) | times

    def _annotate(self, batch: Batch) -> tuple[Batch, Metrics]:
        """Add what the estimator and the loss compare with."""
        if self.run.config.generation.reshaping:  # they are of another distribution than the trainer's
            batch = batch.without("sampler_logprobs")
        if self.reference:
            batch = batch.with_columns(reference_logprobs=self.reference(batch, "logprobs")["logprobs"])
        if self.critic:
            batch = self.critic.annotate(batch)
        if self.method.kl_reward:
            old_logprobs = self.policy.forward(batch, "logprobs")["logprobs"]
            return self.method.kl_reward.charge(batch.with_columns(old_logprobs=old_logprobs))
        return batch, {}

    def _train(self, batch: Batch, step: int) -> Metrics:
        config, options, loss = self.run.config, self.run.config.rl, self.method.loss
        rate = self.run.learning_rate(options.learning_rate, options, step, self.method.first_update)
        seed = derive_seed(config.seed, "updates", step)
        updates = minibatches(batch, self.update_size, options.num_epochs_per_step, seed)
        if len(updates) > 1 and "old_logprobs" not in batch.columns:
            needed = sorted({samples[i] for samples in updates for i in weigh(batch.select(samples), loss)[1]})
            batch = batch.with_columns(old_logprobs=self.policy.forward(batch, "logprobs", only=needed)["logprobs"])
        return combine(self.policy.train(batch.select(rows), loss, rate) for rows in updates) | {"learning_rate": rate}

    def validate(self, step: int) -> Metrics:
        return validate(self.run, self.plan, self.buffer.rollouts, step)

    def state_dict(self) -> dict[str, Any]:
        kl_reward = self.method.kl_reward.state_dict() if self.method.kl_reward else {}
        return self.buffer.state_dict() | {"update_size": self.update_size, "kl_reward": kl_reward}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state)
        if self.method.kl_reward:
            self.method.kl_reward.load_state_dict(state["kl_reward"])

    def save(self, folder: Path) -> None:
        self.plan.model.save(folder)

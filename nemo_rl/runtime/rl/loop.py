"""The RL loop. Algorithms differ in the method that they give it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.algorithms.advantages.resampling import resampled
from nemo_rl.metrics import Metrics, prefixed, timed
from nemo_rl.models.policy.policy import Policy
from nemo_rl.rollouts.buffer import Buffer
from nemo_rl.runtime.lifecycle.supervisor import Run
from nemo_rl.runtime.observing.processes import Workers
from nemo_rl.runtime.rl.actor import Actor
from nemo_rl.runtime.rl.annotation import Annotator
from nemo_rl.runtime.rl.critic import Critic
from nemo_rl.runtime.rl.method import Method
from nemo_rl.runtime.rl.plan import Plan
from nemo_rl.runtime.rl.reference import Reference
from nemo_rl.runtime.rl.samples import describe_samples, rollout_rows
from nemo_rl.runtime.rl.validation import validate
from nemo_rl.runtime.roles import Roles
from nemo_rl.seeds import derive_seed


@dataclass(frozen=True)
class RLLoop:
    run: Run
    plan: Plan
    method: Method
    buffer: Buffer
    annotate: Annotator
    actor: Actor
    critic: Critic | None
    reference: Reference | None
    roles: Roles

    def step(self, step: int) -> Metrics:
        times, rollouts, config = Metrics(), self.buffer.rollouts, self.run.config
        with rollouts.timing_idleness(times):
            with timed(times, "rollouts"):
                episodes, metrics = self.buffer.take(step)  # sampled and scored
            with timed(times, "logprobs"):
                batch, charges = self.annotate(episodes)  # other models' log-probs, values, the KL in the reward
            batch = self.method.estimator(batch)  # advantages
            self.run.profiler.dump(step, batch)
            drawn = resampled(batch, config.rl.resampling, derive_seed(config.seed, "resampling", step))
            if self.critic:
                with timed(times, "critic"):
                    metrics |= self.critic.train(drawn, step, self.run)
            if step >= self.method.first_update:
                with timed(times, "train"):
                    metrics |= self.actor.train(drawn, step, self.run)
            with timed(times, "sync"):
                if self.reference:
                    self.reference.refresh(step)
                self.run.note_sound(self, step)
                rollouts.publish(version=step)  # new weights to the engines
        self.run.folder.write_rows("rollouts", step, rollout_rows(rollouts, episodes, batch, step))
        described = describe_samples(episodes, step, config.rl.env.has_a_reward)
        return prefixed("train", described | charges | metrics) | times

    def validate(self, step: int) -> Metrics:
        return validate(self.run, self.plan, self.buffer.rollouts, self.annotate, step)

    @property
    def models(self) -> dict[str, Policy]:
        """A reference that is never refreshed stays the model that the run began with."""
        refreshed = self.reference if self.reference and self.reference.sync else None
        return {part.model.role: part.model for part in (self.actor, self.critic, refreshed) if part}

    @property
    def workers(self) -> Workers:
        return self.roles.workers

    @property
    def devices(self) -> int:
        return sum(shape.world_size for shape in self.plan.shapes.values())

    def state_dict(self) -> dict[str, Any]:
        kl_reward = self.method.kl_reward.state_dict() if self.method.kl_reward else {}
        return self.buffer.state_dict() | {"update_size": self.actor.update_size, "kl_reward": kl_reward}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state)
        if self.method.kl_reward:
            self.method.kl_reward.load_state_dict(state["kl_reward"])

    def save(self, folder: Path) -> None:
        self.plan.model.save(folder)

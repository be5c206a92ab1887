"""The models, engines and prompts of an RL run."""

import logging
import time
from dataclasses import dataclass, replace
from statistics import mean
from typing import Any

from nemo_rl.algorithms.objective import RLObjective
from nemo_rl.batch import Batch
from nemo_rl.config.rl import DistillConfig, PPOConfig, RLConfig
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.hints import HintWriter
from nemo_rl.data.order import Order
from nemo_rl.data.task import Task
from nemo_rl.environments.rewards import Rewards
from nemo_rl.metrics import Metrics, timed
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.policy.divergence import Divergence
from nemo_rl.models.policy.interface import Loss
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync.reference import ReferenceSync
from nemo_rl.rollouts.buffer import Buffer, Stages
from nemo_rl.rollouts.episode import Episode
from nemo_rl.runtime.lifecycle.supervisor import Supervisor
from nemo_rl.runtime.lifecycle.workload import Workload
from nemo_rl.runtime.observing.processes import Workers
from nemo_rl.runtime.plan.model import ModelPlan
from nemo_rl.runtime.plan.sampling import SamplingPlan
from nemo_rl.runtime.rl.diagnosis import GapDiagnosis
from nemo_rl.runtime.rl.reference import Reference
from nemo_rl.runtime.rl.samples import describe_samples, rollout_rows
from nemo_rl.runtime.rl.validation import teacher_gaps, validation_metrics
from nemo_rl.runtime.roles import Roles

log = logging.getLogger("nemo_rl")

# The options that act only through one of the run's methods.
_OPTIONS_OF = {
    "run.loss": (
        "loss",
        "clip_ratio",
        "kl_coeff",
        "kl_estimator",
        "kl_weighting",
        "kl_clip",
        "entropy_coeff",
        "importance_sampling",
        "rejection",
    ),
    "run.add_advantages": ("advantage", "kl_reward", "resampling"),
    "run.minibatches": ("global_batch_size", "gradient_accumulation_steps", "num_epochs_per_step", "shuffle_updates"),
}


@dataclass(frozen=True)
class RLSetup:
    """All that an RL run settles before it starts any worker."""

    options: RLConfig
    objective: RLObjective
    model: ModelPlan
    sampling: SamplingPlan
    rewards: Rewards
    stages: Stages
    tasks: DiskList[Task]
    order: Order
    val_tasks: DiskList[Task]
    val_sampling: Sampling
    trusts_the_sampler: bool  # that its log-probs are of the trainer's distribution
    hints: HintWriter | None  # of the teacher

    @property
    def refresh_period(self) -> int | None:
        """The steps after which the reference gets the policy's weights, if it ever does."""
        refresh = self.options.reference.refresh
        return self.order.steps_per_epoch if refresh == "epoch" else refresh


class RLWorkload(Workload):
    def __init__(self, supervisor: Supervisor, setup: RLSetup, roles: Roles, update_size: int) -> None:
        super().__init__(supervisor, setup.model, roles.start("policy"), setup.objective.first_update)
        self.setup = setup
        self.update_size = update_size
        self._roles = roles
        self._reference = self._start_reference(setup.refresh_period) if setup.objective.needs_a_reference else None
        self.critic = roles.start("critic") if "critic" in roles else None
        self.teacher = roles.start("teacher") if "teacher" in roles else None
        if self.teacher and isinstance(setup.options, DistillConfig):
            self.policy.compare("teacher_kl", self.teacher, Divergence.from_config(setup.options.teacher))
        self.rollouts = roles.rollouts(self.policy, setup.rewards, supervisor.settings.seed, supervisor.steps.start - 1)
        self.buffer = self._new_buffer()
        self._diagnosis = GapDiagnosis(
            self.rollouts,
            self.policy,
            setup.sampling.sampling,
            algorithm=supervisor.settings.algorithm,
            limit=setup.options.max_logprob_error,
        )
        self.episodes: list[Episode] = []  # that this step has sampled
        self.advantages: dict[int, float] = {}  # of those episodes, by their positions
        self._published_updates = 0  # that the engines' weights have had
        self._synced_step = 0
        self.unused_parts = set(_OPTIONS_OF)  # of the config, which the loop has not asked for
        self._clocks = self._read_clocks()

    @property
    def reference(self) -> Reference:
        """The reference model. If the config's loss needs none, it starts when a loop's own loss first does."""
        if self._reference is None:
            self._reference = self._start_reference(refresh_period=None)
        return self._reference

    @property
    def models(self) -> dict[str, Policy]:
        models = {"policy": self.policy}
        if self.critic:
            models["critic"] = self.critic
        if self._reference and self._reference.sync:  # any other stays the model that the run began with
            models["reference"] = self._reference.model
        return models

    @property
    def workers(self) -> Workers:
        return self._roles.workers

    @property
    def devices(self) -> int:
        return self._roles.devices

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        self.episodes = []
        self.advantages = {}
        self._clocks = self._read_clocks()
        options = self.setup.options
        if not options.max_staleness:
            self.rollouts.generation.clear_caches()
        if self.critic and isinstance(options, PPOConfig):
            self.critic.learning_rate = self.supervisor.learning_rate(options.value_learning_rate, options.critic, step)

    def end_step(self) -> Metrics:
        if self._synced_step != self.step or self._engines_are_behind:
            self.sync_weights(ends_step=True)
        seconds, waited, busy = (now - before for now, before in zip(self._read_clocks(), self._clocks, strict=True))
        self.metrics.times["time/trainer_idle"] = waited
        self.metrics.times["time/engine_idle"] = max(0.0, seconds - busy)
        if self.episodes:
            rows = rollout_rows(self.rollouts, self.episodes, self.advantages, self.step)
            self.supervisor.rollout_writer.write(self.step, rows)
            described = describe_samples(self.episodes, self.step, self.setup.options.env.has_a_reward)
            self.metrics.observed = described | self.metrics.observed
        if self.critic:
            rates = self.critic.used_learning_rates or [self.critic.learning_rate]
            self.metrics.observed["value_learning_rate"] = mean(rates)
        if self.policy.updates:
            self._warn_of_unused_parts()
        metrics = super().end_step()
        metrics.pop("train/value_skipped_samples", None)  # the critic's loss skips none
        gap = metrics.get("train/logprob_error")
        if gap is not None and (diagnosis := self._diagnosis.examine(self.step, gap, self.episodes)):
            self.supervisor.folder.add_diagnosis(diagnosis)
        return metrics

    def with_reference_logprobs(self, batch: Batch, loss: Loss) -> Batch:
        with timed(self.metrics.times, "logprobs"):
            return batch.with_columns(reference_logprobs=self.reference.logprobs(batch))

    def with_hints(self, episodes: list[Episode]) -> list[Episode]:
        """Give the episodes the teacher's hints, if it has any. A loop's own prompts may lack the columns for one."""
        writer = self.setup.hints
        if not writer:
            return episodes
        tasks = {id(episode.task): episode.task for episode in episodes}
        hints = {key: writer(task) for key, task in tasks.items() if writer.has_columns(task)}
        return [replace(episode, hint=hints.get(id(episode.task))) for episode in episodes]

    def note_advantages(self, batch: Batch) -> None:
        """Keep the advantage of each sampled episode's first token, for the run folder."""
        if "rollout" not in batch.scalars:
            return
        advantages = batch.trained_only().rows("advantages")
        firsts = {first for first, *_ in batch.episodes()}
        for sample, (position, own) in enumerate(zip(batch.scalars["rollout"].tolist(), advantages, strict=True)):
            if sample in firsts and len(own):
                self.advantages[int(position)] = float(own[0])

    def sync_weights(self, *, ends_step: bool) -> None:
        """Refresh the reference if that is due, and give the engines the policy's weights.

        With `ends_step`, the step has had all its updates, so it is saved even if the engines cannot take the weights.
        """
        with timed(self.metrics.times, "sync"):
            if self._reference:
                self._reference.refresh(self.step)
            if ends_step:
                self.on_updated()
            self._publish()
        self._synced_step = self.step

    def update_engines(self) -> None:
        """Give the engines the policy's weights, if it has been trained since they got theirs."""
        if self._engines_are_behind:
            with timed(self.metrics.times, "sync"):
                self._publish()

    def validate(self, step: int) -> Metrics:
        setup = self.setup
        group_size = setup.options.val_generation.num_generations_per_prompt
        # The seeds are the same at every step, so that only the policy differs.
        episodes = self.rollouts.play(setup.val_tasks, setup.val_sampling, group_size, "validation")
        self.supervisor.folder.write_rows("validation", step, map(self.rollouts.record, episodes))
        gaps = teacher_gaps(self.with_hints(episodes), self.policy, self.teacher) if self.teacher else None
        return validation_metrics(episodes, group_size, setup.rewards, setup.options.env, gaps)

    def state_dict(self) -> dict[str, Any]:
        kl_reward = self.setup.objective.kl_reward
        own = {"update_size": self.update_size, "kl_reward": kl_reward.state_dict() if kl_reward else {}}
        return self.buffer.state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer = self._new_buffer()  # without the episodes in flight, which are of another position in the data
        self.buffer.load_state_dict(state)
        if kl_reward := self.setup.objective.kl_reward:
            kl_reward.load_state_dict(state["kl_reward"])

    @property
    def _engines_are_behind(self) -> bool:
        return self._published_updates != self.policy.updates

    def _warn_of_unused_parts(self) -> None:
        """Tell once of the options that are set, and that a user's loop has trained without."""
        options = self.setup.options
        for part in sorted(self.unused_parts):
            for name in _OPTIONS_OF[part]:
                default = type(options).model_fields[name].get_default(call_default_factory=True)
                if getattr(options, name) != default:
                    key = f"{self.supervisor.settings.algorithm}.{name}"
                    log.warning("%s has no effect: the loop does not use %s.", key, part)
        self.unused_parts.clear()

    def _new_buffer(self) -> Buffer:
        setup = self.setup
        last_step = self.supervisor.total_steps
        return Buffer(self.rollouts, setup.tasks, setup.order, setup.stages, setup.options.max_staleness, last_step)

    def _publish(self) -> None:
        self.rollouts.publish(version=self.step)
        self._published_updates = self.policy.updates

    def _start_reference(self, refresh_period: int | None) -> Reference:
        if self.policy.recipe.lora.rank and not refresh_period:
            self.policy.compare("kl", self.policy)
            return Reference(self.policy, is_the_policy=True)
        model = self._roles.start("reference")
        self.policy.compare("kl", model)
        if not refresh_period:
            return Reference(model)
        bucket_bytes = self._roles.generation.spec.options.sync_bucket_bytes
        return Reference(model, sync=ReferenceSync(self.policy, model, bucket_bytes), period=refresh_period)

    def _read_clocks(self) -> tuple[float, float, float]:
        """Return the time, the seconds that the trainer has waited for episodes, and those of the engines' work."""
        return time.perf_counter(), self.rollouts.waited_seconds, self.rollouts.generation.busy_seconds

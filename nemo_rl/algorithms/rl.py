"""The RL loop. Algorithms differ in the estimator and the loss that they give it."""

from dataclasses import dataclass
from pathlib import Path

from nemo_rl.algorithms.advantages import Estimator
from nemo_rl.algorithms.preflight import Plan
from nemo_rl.algorithms.run import Run
from nemo_rl.algorithms.schedule import learning_rate, minibatches
from nemo_rl.algorithms.validation import validate
from nemo_rl.batch import Batch
from nemo_rl.metrics import Metrics, combine, prefixed, timed
from nemo_rl.models.policy.interface import Loss
from nemo_rl.models.policy.policy import Policy, weigh
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.seeds import derive_seed


@dataclass(frozen=True)
class RLLoop:
    run: Run
    plan: Plan
    policy: Policy
    reference: Policy | None
    rollouts: Rollouts
    estimator: Estimator
    loss: Loss
    update_size: int

    def train(self) -> None:
        run, options = self.run, self.run.config.grpo
        if run.resumed:  # the reference is not loaded: it stays the model that the run began with
            self.policy.load(run.resumed.folder / "policy")
            self.rollouts.load_state_dict(run.resumed.state["rollouts"])
        self.rollouts.publish(self.policy, version=run.steps.start - 1)
        run.begin()
        if self.plan.val_tasks and options.val_at_start and not run.resumed:
            run.log(0, validate(run, self.plan, self.rollouts, 0))

        for step in run.steps:
            metrics = self._step(step)
            if self.plan.val_tasks and run.is_due(step, options.val_period):
                metrics |= validate(run, self.plan, self.rollouts, step)
            run.log(step, metrics)
            run.save_if_due(step, {"rollouts": self.rollouts.state_dict(), "update_size": self.update_size}, self._save)

    def _step(self, step: int) -> Metrics:
        config, times = self.run.config, Metrics()
        rate = learning_rate(config.grpo, step, self.run.total_steps)
        with timed(times, "step"):
            with timed(times, "rollouts"):
                episodes = self.rollouts.collect(step)
            batch = self.estimator(Batch.from_samples([episode.sample(i) for i, episode in enumerate(episodes)]))
            seed = derive_seed(config.seed, "updates", step)
            updates = minibatches(batch, self.update_size, config.grpo.num_epochs_per_step, seed)
            with timed(times, "logprobs"):
                batch = self._annotate(batch, updates)
            with timed(times, "train"):
                results = [self.policy.train(batch.select(samples), self.loss, rate) for samples in updates]
            with timed(times, "sync"):
                self.rollouts.publish(self.policy, version=step)

        advantages = [float(column[-1]) for column in batch.split("advantages")]
        rows = [self.rollouts.record(e) | {"advantage": a} for e, a in zip(episodes, advantages, strict=True)]
        self.run.folder.write_rows("rollouts", step, rows)
        metrics = combine([*(episode.metrics for episode in episodes), *results])
        return prefixed("train", metrics | {"learning_rate": rate}) | times

    def _annotate(self, batch: Batch, updates: list[list[int]]) -> Batch:
        """Add the log-probs that the loss compares with."""
        if self.run.config.generation.cuts_off:  # they are of another distribution than the trainer's
            batch = batch.without("sampler_logprobs")
        if self.reference:
            batch = batch.with_columns(reference_logprobs=self.reference.forward(batch, "logprobs")["logprobs"])
        if len(updates) > 1:
            needed = sorted({samples[i] for samples in updates for i in weigh(batch.select(samples), self.loss)[1]})
            batch = batch.with_columns(old_logprobs=self.policy.forward(batch, "logprobs", only=needed)["logprobs"])
        return batch

    def _save(self, folder: Path) -> None:
        self.plan.model.save(folder / "policy" / "huggingface")
        self.policy.save(folder / "policy")

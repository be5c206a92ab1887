"""The methods with which a loop for GRPO, PPO or distillation is written."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any, cast

import torch

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.advantages.resampling import resampled
from nemo_rl.algorithms.kto import KTOLoss
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.losses.pairs import PairLoss
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.batch import Batch
from nemo_rl.config.rl import PPOConfig, RLConfig
from nemo_rl.errors import UserError
from nemo_rl.metrics import timed
from nemo_rl.models.policy.interface import Loss
from nemo_rl.models.policy.policy import Policy, weigh
from nemo_rl.rollouts.episode import Episode, batch_from_episodes
from nemo_rl.rollouts.failures import scores_of_a_part
from nemo_rl.runtime.lifecycle.schedule import minibatches
from nemo_rl.runtime.lifecycle.stepper import Stepper
from nemo_rl.runtime.rl.workload import RLWorkload
from nemo_rl.runtime.rows import RowReader, require_all
from nemo_rl.runtime.run import Run
from nemo_rl.seeds import derive_seed


class RLRun(Run):
    """A run of GRPO or distillation. Beside the policy, it has engines that sample and rewards that score."""

    _workload: RLWorkload

    def __init__(self, workload: RLWorkload, stepper: Stepper, reader: RowReader) -> None:
        super().__init__(workload, stepper, reader)
        self._setup = workload.setup
        self._generate_calls = (0, count())  # a step, and the calls in it

    @property
    def options(self) -> RLConfig:
        """The config's section of this algorithm, such as `grpo`."""
        return self._setup.options

    @property
    def loss(self) -> PolicyGradientLoss:
        """The policy's loss, as the config describes it."""
        self._workload.unused_parts.discard("run.loss")
        return self._setup.objective.loss

    @property
    def estimator(self) -> Estimator:
        """The advantage estimator, as the config describes it."""
        return self._setup.objective.estimator

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that `sample` has given in this step. The scalar `rollout` of its batches is an index here."""
        return list(self._workload.episodes)

    def sample(self) -> Batch:
        """Sample a group of responses to each of the next prompts of the data, and return them with their rewards.

        Each prompt is a group of the batch, and `batch.scalars["reward"]` has the rewards. Reward shaping and dynamic
        sampling have been applied. With `max_staleness`, the sampling began up to so many steps ago.
        """
        workload = self._workload
        workload.update_engines()
        with timed(workload.metrics.times, "rollouts"):
            episodes, metrics = workload.buffer.take(workload.step)
        workload.metrics.observed |= metrics
        episodes = workload.with_hints(episodes)
        batch = batch_from_episodes(episodes)
        batch = batch.with_scalars(rollout=batch.scalars["episode"] + len(workload.episodes))
        batch = self._with_reward_parts(batch, episodes)
        workload.episodes += episodes
        return batch if self._setup.trusts_the_sampler else batch.without("sampler_logprobs")

    def generate(
        self,
        prompts: Iterable[Any],
        *,
        num_generations: int = 1,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        scored: bool = False,
    ) -> list[Episode]:
        """Sample responses to prompts of your own from the policy as it is now. `batch_from_episodes` trains on them.

        Args:
            prompts: Each is a user's message as text, a list of messages, or a dict like a row of the data.
            num_generations: How many responses each prompt gets. They follow one another in the result.
            temperature: 0 is greedy. The default is the config's.
            max_new_tokens: The default is the config's.
            scored: Have the run's rewards set each episode's `reward`. The prompts then need the rewards' columns.

        Example:
            answers = [episode.response for episode in run.generate(["What is 3 + 4?"], temperature=0)]
        """
        key = "run.generate"
        sampling = self._setup.sampling.sampling
        if temperature is not None:
            sampling = replace(sampling, temperature=temperature)
        if max_new_tokens is not None:
            sampling = replace(sampling, max_new_tokens=max_new_tokens)
        if not (isinstance(num_generations, int) and isinstance(sampling.max_new_tokens, int)):
            raise UserError(f"{key}: num_generations and max_new_tokens must be whole numbers.")
        if num_generations < 1 or sampling.max_new_tokens < 1 or sampling.temperature < 0:
            raise UserError(
                f"{key}: num_generations and max_new_tokens must be at least 1, and temperature at least 0."
            )
        given = self._reader.tasks(prompts, key)
        tasks = self._setup.sampling.playable(given, key)
        require_all(len(tasks), len(given), key)
        self._setup.sampling.environments.check_groups(tasks, num_generations, key)

        workload = self._workload
        if self._generate_calls[0] != workload.step:
            self._generate_calls = (workload.step, count())
        occasion = f"generate {workload.step} {next(self._generate_calls[1])}"
        workload.update_engines()
        with timed(workload.metrics.times, "rollouts"):
            episodes = workload.rollouts.play(tasks, sampling, num_generations, occasion, scored=scored)
        return workload.with_hints(episodes)

    def add_advantages(self, batch: Batch, estimator: Estimator) -> Batch:
        """Add the column `advantages`, and also `returns` if the batch has a critic's `values`.

        If the config asks for them, a KL penalty first lowers the rewards (`kl_reward`), and the episodes are then
        drawn again by their rewards (`resampling`).
        """
        if not (isinstance(estimator, Estimator) and isinstance(estimator.formula, Formula)):
            raise UserError("run.add_advantages takes `run.estimator`. Give your own function as `advantage.name`.")
        workload = self._workload
        workload.unused_parts.discard("run.add_advantages")
        if kl_reward := self._setup.objective.kl_reward:
            with timed(workload.metrics.times, "logprobs"):
                if kl_reward.reads_reference_logprobs and "reference_logprobs" not in batch.columns:
                    batch = batch.with_columns(reference_logprobs=workload.reference.logprobs(batch))
                batch, metrics = kl_reward.penalize(batch, self.policy.forward(batch, *kl_reward.needs))
            self.log(metrics)
        if estimator.reads_squared_probs:
            with timed(workload.metrics.times, "logprobs"):
                outputs = self.policy.forward(batch, "logprobs", "squared_probs")
            batch = batch.with_columns(old_logprobs=outputs["logprobs"], squared_probs=outputs["squared_probs"])
        batch = estimator(batch)
        workload.note_advantages(batch)
        self._supervisor.profiler.dump(workload.step, batch)
        return resampled(batch, self.options.resampling, self._seed_for("resampling"))

    def minibatches(self, batch: Batch, loss: Loss) -> Iterator[Batch]:
        """Yield the samples of each update: `global_batch_size` episodes at a time, for `num_epochs_per_step` epochs.

        If there are several updates, each minibatch has the policy's log-probs from before the first one, as the
        column `old_logprobs`. Episodes that reward shaping has masked are not trained, nor are pairs that have one.
        """
        if "mismatched" in batch.scalars:
            raise UserError("run.minibatches would part KTO's samples. Call `with_mismatches` on each minibatch.")
        self._workload.unused_parts.discard("run.minibatches")
        with timed(self._workload.metrics.times, "train"):
            if "masked" in batch.scalars:
                batch = _without_masked(batch, loss)
            seed = self._seed_for("updates")
            updates = minibatches(
                batch,
                size=self._workload.update_size,
                epochs=self.options.num_epochs_per_step,
                seed=seed if self.options.shuffle_updates else None,
                whole_groups=loss.whole_groups,
            )
            if isinstance(loss, PolicyGradientLoss) and loss.chooser:
                yield from self._with_chosen_tokens(batch, updates, loss, seed)
                return
            # A lone update takes the old log-probs from its own forward pass.
            if len(updates) > 1 and "old_logprobs" not in batch.columns:
                outputs = self.policy.forward(batch, "logprobs", only=_samples_that_run(batch, updates, loss))
                batch = batch.with_columns(old_logprobs=outputs["logprobs"])
            batch = _with_weights_of_the_step(batch, loss)
            for samples in updates:
                yield batch.select(samples)

    def sync_weights(self) -> None:
        """Give the engines the policy's new weights. If a loop does not, the run does so before it samples again."""
        self._workload.sync_weights(ends_step=self._stepper.sync_ends_a_step)

    def _with_chosen_tokens(
        self, batch: Batch, updates: list[list[int]], loss: PolicyGradientLoss, seed: int
    ) -> Iterator[Batch]:
        """Yield the minibatches of a covariance loss, which picks tokens by the policy as it is before each update."""
        if "old_logprobs" not in batch.columns:
            batch = batch.with_columns(old_logprobs=self.policy.forward(batch, "logprobs")["logprobs"])
        batch = _with_weights_of_the_step(batch, loss)
        for index, samples in enumerate(updates):
            minibatch = batch.select(samples)
            logprobs = self.policy.forward(minibatch, "logprobs")["logprobs"] if index else minibatch["old_logprobs"]
            yield loss.with_chosen(minibatch, logprobs, derive_seed(seed, index))

    def _with_reward_parts(self, batch: Batch, episodes: list[Episode]) -> Batch:
        """Add a scalar for each reward that the estimator reads."""
        found = _all_reward_parts(episodes) if self.estimator.reads_every_part else []
        weights = self.estimator.weights_of_parts(found)
        if not weights:
            return batch
        if not any(episode.has_timed_out for episode in episodes):
            self._setup.objective.require_reward_parts({name for episode in episodes for name in episode.metrics})
        for name, weight in weights.items():
            scores = scores_of_a_part(episodes, name, weight)
            per_sample = torch.tensor(scores, dtype=torch.float64)[batch.scalars["episode"]]
            batch = batch.with_scalars(**{f"reward/{name}": per_sample})
        return batch

    def _seed_for(self, purpose: str) -> int:
        return derive_seed(self._supervisor.settings.seed, purpose, self._workload.step)


class PPORun(RLRun):
    """A run of PPO, which also has a critic."""

    @property
    def options(self) -> PPOConfig:
        """The config's `ppo` section."""
        return cast(PPOConfig, self._setup.options)

    @property
    def critic(self) -> Policy:
        """The model that predicts each token's return. It has its own learning rate and schedule."""
        assert self._workload.critic
        return self._workload.critic

    def add_values(self, batch: Batch) -> Batch:
        """Add the critic's predictions as the column `values`."""
        with timed(self._workload.metrics.times, "logprobs"):
            return batch.with_columns(values=self.critic.forward(batch, "values")["values"])

    def critic_minibatches(self, batch: Batch) -> Iterator[Batch]:
        """Yield the samples of each of the critic's updates, as the config's `ppo.critic` section divides them."""
        options = self.options.critic
        with timed(self._workload.metrics.times, "critic"):
            updates = minibatches(
                batch,
                size=options.global_batch_size or len(batch),
                epochs=options.num_epochs_per_step,
                seed=self._seed_for("critic updates") if self.options.shuffle_updates else None,
            )
            for samples in updates:
                yield batch.select(samples)


def _all_reward_parts(episodes: list[Episode]) -> list[str]:
    """Return the names of the parts that these episodes' rewards have."""
    names: set[str] = set()
    for episode in episodes:
        own = {name.removeprefix("reward/") for name in episode.metrics if name.startswith("reward/")}
        if not own:
            raise UserError(f"advantage.name: gdpo compares a reward's parts, and {episode.task.location} got none.")
        names |= own
    return sorted(names)


def _without_masked(batch: Batch, loss: Loss) -> Batch:
    is_masked = batch.scalars["masked"] != 0
    if not is_masked.any():
        return batch
    if isinstance(loss, PairLoss):  # a pair's other response would be compared with nothing
        pairs = batch.scalars["group"]
        return batch.select(~torch.isin(pairs, pairs[is_masked]))
    if isinstance(loss, KTOLoss):  # a response without tokens would still count in its mean
        return batch.select(~is_masked)
    return batch.with_columns(trained=batch["trained"] & batch.spread(~is_masked))


def _with_weights_of_the_step(batch: Batch, loss: Loss) -> Batch:
    """Normalise the old policy's importance weights over all of a step's updates, if the loss asks for that."""
    if not (isinstance(loss, PolicyGradientLoss) and loss.correction and "old_logprobs" in batch.columns):
        return batch
    if loss.correction.normalizes and loss.correction.numerator == "old":
        return loss.with_importance(batch, batch["old_logprobs"])
    return batch


def _samples_that_run(batch: Batch, updates: list[list[int]], loss: Loss) -> list[int]:
    """Return the samples that have a weight in some update. The others need no old log-probs."""
    running: set[int] = set()
    for samples in updates:
        _, positions = weigh(batch.select(samples), loss)
        running.update(samples[position] for position in positions)
    return sorted(running)

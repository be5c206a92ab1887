"""Running a shrunken training job, and recording what its models compute for the comparisons that follow."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.batch import ROUTES, Batch, Sample
from nemo_rl.config.run import RunConfig
from nemo_rl.metrics import Metrics
from nemo_rl.models.policy.hinted import with_hints_applied
from nemo_rl.models.policy.interface import ModelSpec, Output, Outputs
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.recipe import Recipe
from nemo_rl.rollouts.episode import batch_from_episodes
from nemo_rl.runtime.rehearsal.probe_loss import ProbeLoss
from nemo_rl.runtime.rehearsal.small_job import LOOP_STEPS
from nemo_rl.runtime.rl.run import PPORun, RLRun
from nemo_rl.runtime.run import Run
from nemo_rl.runtime.supervised.run import SupervisedRun
from nemo_rl.runtime.train import Loop, start

_PROBE_LEARNING_RATE = 1e-2  # large, so that an engine which missed the update is far off


@dataclass(frozen=True)
class Probe:
    """One update of a trained model on a known batch and loss, with its outputs before and after."""

    spec: ModelSpec
    batch: Batch
    loss: ProbeLoss
    grad_norm: float
    before: Outputs
    after: Outputs

    @property
    def recipe(self) -> Recipe:
        return self.spec.recipe


@dataclass
class Measurements:
    """What the models of a run computed. Each output has a value for each trained token of its batch.

    Attributes:
        initial: Random tokens, with the policy's `logprobs` before any update. A reward model has none.
        probes: The update of each trained model in the last step, by its role.
        teacher: If there is one, its recipe, and the samples that it read with its `logprobs`.
        synced: Responses that were sampled after that update, with `sampler_logprobs` and the trainer's `logprobs`.
        metrics: The rows of `metrics.jsonl`.
    """

    initial: Batch | None = None
    probes: dict[str, Probe] = field(default_factory=dict)
    teacher: tuple[Recipe, Batch] | None = None
    synced: Batch | None = None
    metrics: list[Metrics] = field(default_factory=list)


def measure_run(config: RunConfig, loop: Loop) -> Measurements:
    """Run the job's own loop for its steps and the probes for one more, with a checkpoint after each, and export."""
    measured = Measurements()
    with start(config, callbacks=[_ends_the_loop]) as run:
        if run.policy.recipe.head == "tokens":
            batch = _random_tokens(run.policy.recipe)
            measured.initial = batch.with_columns(**run.policy.forward(batch, "logprobs"))
        loop(run)
        for _ in run.steps():
            _probe_step(run, measured)
    measured.metrics = run.history
    return measured


def resume_run(config: RunConfig, loop: Loop, loaded: Path) -> None:
    """Resume the run, save the policy as it was loaded to the folder `loaded`, and take the loop's remaining step."""
    with start(config, callbacks=[_ends_the_loop]) as run:
        run.policy.save(loaded)
        loop(run)


def _ends_the_loop(step: int, metrics: Metrics) -> bool:
    return step == LOOP_STEPS


def _random_tokens(recipe: Recipe) -> Batch:
    """Return two samples with a common prompt. Their ids are low, because the special ones are usually the last."""
    limit = recipe.config().get_text_config().vocab_size // 2
    prompt, *responses = torch.randint(limit // 2, limit, (3, 20), generator=torch.Generator().manual_seed(0)).tolist()
    trained = [False] * len(prompt) + [True] * len(responses[0])
    return Batch.from_samples([Sample(prompt + response, trained) for response in responses])


def _probe_step(run: Run, measured: Measurements) -> None:
    assert isinstance(run, RLRun | SupervisedRun)
    batch = run.sample() if isinstance(run, RLRun) else run.next_batch()
    if isinstance(run, RLRun) and run.options.max_staleness:  # older weights chose these routes
        batch = batch.without(ROUTES)
    batch = run.add_logprobs(batch, run.loss)
    if teacher := run._workload.teacher:
        read = with_hints_applied(batch) if teacher.spec.reads_hints else batch
        logprobs = teacher.forward(batch, "logprobs")["logprobs"][batch["trained"]]
        measured.teacher = teacher.recipe, read.with_columns(logprobs=read.from_trained(logprobs))
    factors = torch.randn(len(batch["tokens"]), generator=torch.Generator().manual_seed(0))
    batch = batch.with_columns(factor=factors)

    # An exact KL needs a second model, so the probe leaves it to the loop's steps.
    measured.probes["policy"] = _probe(run.policy, batch, run.loss.needs - {"kl", "teacher_kl"})
    if isinstance(run, PPORun):
        measured.probes["critic"] = _probe(run.critic, batch, frozenset({"values"}))
    if isinstance(run, RLRun):
        measured.synced = _sample_again(run)


def _probe(model: Policy, batch: Batch, outputs: frozenset[Output]) -> Probe:
    def at_trained_tokens(batch: Batch) -> dict[str, Tensor]:
        return {name: column[batch["trained"]] for name, column in model.forward(batch, *outputs).items()}

    loss = ProbeLoss(outputs)
    before = at_trained_tokens(batch)
    metrics = model.train(batch, loss, _PROBE_LEARNING_RATE)
    after = at_trained_tokens(batch.without(ROUTES))  # the routers now choose otherwise, as they will in the export
    return Probe(model.spec, batch, loss, metrics["grad_norm"], before, after)


def _sample_again(run: RLRun) -> Batch:
    """Sync the weights, and sample from this step's prompts once more, so that a stale cache would show too."""
    run.sync_weights()
    tasks = list({episode.group: episode.task for episode in run.episodes}.values())
    sampling = run._setup.sampling.sampling
    group_size = max(2, run._setup.sampling.environments.cohort_size(tasks))
    episodes = run._workload.rollouts.play(tasks, sampling, group_size, "rehearsal", scored=False)
    batch = batch_from_episodes(episodes)
    return batch.with_columns(**run.policy.forward(batch, "logprobs"))

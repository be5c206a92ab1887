"""Evaluation: a model's responses to held-out prompts, its loss on held-out rows, and lm-eval's benchmarks."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from nemo_rl.config.environment import RewardConfig
from nemo_rl.config.masking import masked_errors
from nemo_rl.config.run import RunConfig
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.errors import UserError
from nemo_rl.metrics import Metrics, timed
from nemo_rl.models.policy.policy import Policy
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.runtime.arguments import check_config
from nemo_rl.runtime.evaluation.inputs import read_replies, seed_of
from nemo_rl.runtime.evaluation.lm_eval_tasks import Benchmarks
from nemo_rl.runtime.evaluation.loss import measure_loss
from nemo_rl.runtime.evaluation.responses import Responses
from nemo_rl.runtime.evaluation.results import Results
from nemo_rl.runtime.evaluation.scoring import Scoring
from nemo_rl.runtime.inference import InferenceLaunch, launched
from nemo_rl.runtime.observing.recorder import Recorder
from nemo_rl.runtime.plan.model import ModelPlan, longest_context
from nemo_rl.runtime.plan.notices import facts_of, warn_of_unused_options
from nemo_rl.tracking.console import Console
from nemo_rl.tracking.run_folder import RunFolder, exclusive, set_aside, write_lines
from nemo_rl.tracking.trackers import require_clients

if TYPE_CHECKING:
    from nemo_rl.runtime.evaluation.lm_eval_model import Limits


def evaluate(config: RunConfig) -> dict[str, float]:
    """Measure a model on held-out rows or on lm-eval's tasks, save the results, and return the figures.

    Args:
        config: What `load_config("eval", ...)` returned. `policy.model_name` is a model, an export or a checkpoint.

    Example:
        accuracy = nemo_rl.evaluate(config)["val/accuracy"]
    """
    metrics, _ = evaluate_episodes(config)
    return metrics


@masked_errors()
def evaluate_episodes(config: RunConfig) -> tuple[dict[str, float], list[Episode]]:
    """Run an evaluation, and return its metrics and its episodes."""
    check_config(config, "evaluate")
    require_clients(config.logger)
    RunFolder(config.log_dir).require_free_or_ours()

    def run(launch: InferenceLaunch) -> tuple[Metrics, list[Episode]]:
        evaluation = _Evaluation(launch, console)
        folder = _take_folder(config, launch.stack)
        recorder = launch.stack.enter_context(Recorder.open(launch.plan.settings, folder, console))
        evaluation.announce()
        return evaluation.run(folder, recorder)

    with Console(config.logger).open() as console, launched(config, console.say, run) as results:
        return results


class _Evaluation:
    """The parts of an evaluation that its config asks for."""

    def __init__(self, launch: InferenceLaunch, console: Console) -> None:
        """Read and check all inputs."""
        self._launch = launch
        self._config = config = launch.config
        self._model = model = launch.model
        self._console = console
        parts = config.eval_parts

        self._responses = None
        if parts.responses:
            scoring = Scoring(config.eval, _open_custom_metrics(config, launch.stack))
            prompts = launch.read_prompts()
            scoring.check(prompts.tasks)
            self._responses = Responses(prompts, launch.sampling, scoring)
        self._replies = read_replies(config, model) if parts.loss else None
        self._benchmarks = Benchmarks(config.eval.lm_eval) if parts.lm_eval else None
        if self._benchmarks:
            if config.eval.lm_eval.apply_chat_template:
                model.template.require()
            for name, given in self._benchmarks.generation_kwargs.items():
                _lm_eval_limits(config, model).sampling(given, model, f"eval.lm_eval.tasks: {name}")

    def announce(self) -> None:
        """Say what is about to be evaluated."""
        warn_of_unused_options(self._config, facts_of(self._launch.plan, self._model))
        say = self._console.say
        name = self._launch.plan.model_name
        if self._responses:
            tasks = self._responses.prompts.tasks
            say(f"{self._launch.sampling.example(tasks[0])}\nEvaluating {name} on {len(tasks)} prompts")
        if self._replies:
            say(self._replies.show(self._model.template))
            say(f"Evaluating the loss of {name} on {len(self._replies)} rows")
        if self._benchmarks:
            say(f"Evaluating {name} on {self._benchmarks.documents} documents of lm-eval's tasks")

    def run(self, folder: RunFolder, recorder: Recorder) -> tuple[Metrics, list[Episode]]:
        """Measure, save and print the results. Return the figures and the episodes."""
        times = Metrics()
        episodes: list[Episode] = []
        of_the_loss = Results()
        with self._open_models() as (policy, rollouts), timed(times, "validation"):
            # The user's prompts come last, so that nothing can fail between sampling and saving their responses.
            if self._replies:
                of_the_loss = measure_loss(self._replies, policy, self._console)
            if self._benchmarks:
                from nemo_rl.runtime.evaluation.lm_eval_model import LmEvalModel

                limits = _lm_eval_limits(self._config, self._model)
                of_lm_eval = self._benchmarks.run(LmEvalModel(self._model, limits, policy, rollouts, self._console))
            if self._responses and rollouts:
                episodes = self._responses.sample(rollouts)

        set_aside([*folder.records(), *folder.trackers()], folder.path)
        folder.begin(uuid.uuid4().hex, "eval", self._config.to_yaml(), 0)
        recorder.begin()
        results = Results()
        files = []
        if self._responses and rollouts:
            results = self._responses.score(episodes, rollouts, folder)
            files.append(f"Answers: {folder.rows_at('validation', 0)}")
        results.add(of_the_loss.figures, *of_the_loss.scores)
        if self._benchmarks:
            benchmarked = self._benchmarks.score(of_lm_eval, folder.lm_eval)
            results.add(benchmarked.figures, *benchmarked.scores)
            files.append(f"lm-eval's samples: {folder.lm_eval}")
        write_lines(folder.scores, (scores.to_json() for scores in results.scores))
        recorder.record(0, results.figures | times)
        self._console.say("\n".join([_table(results.figures), *files, f"Folder: {folder.path}"]))
        return results.figures | times, episodes

    @contextmanager
    def _open_models(self) -> Iterator[tuple[Policy, Rollouts | None]]:
        """Load the policy, and start the engines if anything is to be sampled."""
        launch = self._launch
        prompts = len(self._responses.prompts.tasks) if self._responses else 0
        documents = self._benchmarks.documents if self._benchmarks else 0
        rows = max(prompts, documents, len(self._replies or ()))
        if self._responses or (self._benchmarks and self._benchmarks.generation_kwargs):
            with launch.open_engines(rows) as (roles, policy):
                yield policy, roles.rollouts(policy, launch.rewards, seed_of(self._config))
        else:
            with launch.open_policy(rows) as policy:
                yield policy, None


def _lm_eval_limits(config: RunConfig, model: ModelPlan) -> "Limits":
    from nemo_rl.runtime.evaluation.lm_eval_model import Limits

    scored = config.policy.max_seq_len or longest_context(model.config.get_text_config()) or model.max_seq_len
    return Limits(scored=scored, sampled=model.max_seq_len)


def _open_custom_metrics(config: RunConfig, stack: ExitStack) -> dict[str, RewardPool]:
    """Start a pool for each custom metric that is a function, which is called as a reward is."""
    limits = config.eval.env.model_dump(include={"reward_timeout", "num_workers"})
    pools = {}
    for name, metric in config.eval.custom_metrics.items():
        if not metric.compares_text:
            reward = RewardConfig(reward=metric.type, reward_kwargs=metric.metric_kwargs, **limits)
            pools[name] = stack.enter_context(RewardPool(reward, config.plugins))
    return pools


def _take_folder(config: RunConfig, stack: ExitStack) -> RunFolder:
    """Lock the evaluation's folder, and refuse one that holds a training run."""
    folder = RunFolder(config.log_dir)
    if (owner := folder.owner().get("algorithm", "eval")) != "eval":
        raise UserError(
            f"logger.log_dir: {folder.path} holds a run of {owner}. Give the evaluation another folder or name."
        )
    stack.enter_context(exclusive(folder.path, "logger.log_dir"))
    return folder


def _table(figures: Metrics) -> str:
    """Return a line for each metric, with its interval if it has one. Counts of failures are left out if they are 0."""
    width = max(map(len, figures)) - len("val/")
    lines = [""]
    for key, value in figures.items():
        counts_failures = key.endswith(("_timeouts", "_retries", "_truncations", "/timed_out"))
        if (counts_failures and not value) or key.endswith(("accuracy_low", "accuracy_high", "_stderr")):
            continue
        line = f"{key.removeprefix('val/'):<{width}}  {value:.6g}"
        if f"{key}_low" in figures and f"{key}_high" in figures:
            line += f"  (95%: {figures[f'{key}_low']:.4g} to {figures[f'{key}_high']:.4g})"
        if f"{key}_stderr" in figures:
            line += f"  (standard error {figures[f'{key}_stderr']:.2g})"
        lines.append(line)
    return "\n".join(lines)

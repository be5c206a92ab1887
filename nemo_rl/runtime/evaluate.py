"""Evaluation: sample responses to held-out prompts, save every one, and score them."""

import logging
import uuid
from contextlib import ExitStack
from dataclasses import replace

from nemo_rl.checkpoint.verification import workers_verify_models
from nemo_rl.config.environment import RewardConfig
from nemo_rl.config.masking import masked_errors
from nemo_rl.config.run import RunConfig
from nemo_rl.data.loading import LoadedData, Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.data.task import Task
from nemo_rl.data.template import Template
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.errors import UserError
from nemo_rl.metrics import Metrics, timed
from nemo_rl.models.hub import pinning
from nemo_rl.rollouts.episode import Episode
from nemo_rl.runtime.arguments import check_config
from nemo_rl.runtime.evaluation.accuracy import verdicts
from nemo_rl.runtime.evaluation.scoring import Scoring
from nemo_rl.runtime.observing.recorder import Recorder
from nemo_rl.runtime.plan.machine import prepare_machine
from nemo_rl.runtime.plan.memory.launching import MemoryPlanner
from nemo_rl.runtime.plan.model import plan_model
from nemo_rl.runtime.plan.notices import facts_of, warn_of_unused_options
from nemo_rl.runtime.plan.planning import make_plan
from nemo_rl.runtime.plan.sampling import open_environments, open_rewards, plan_sampling
from nemo_rl.runtime.plan.selections import evaluation_selection
from nemo_rl.runtime.roles import open_roles
from nemo_rl.tracking.console import Console
from nemo_rl.tracking.run_folder import RunFolder, exclusive, set_aside

log = logging.getLogger("nemo_rl")


def evaluate(config: RunConfig) -> dict[str, float]:
    """Sample responses to held-out prompts, save and score them, and return the metrics.

    Args:
        config: What `load_config("eval", ...)` returned. `policy.model_name` is a model, an export or a checkpoint.

    Example:
        accuracy = nemo_rl.evaluate(config)["val/accuracy"]
    """
    metrics, _ = evaluate_episodes(config)
    return metrics


@masked_errors()
@workers_verify_models
def evaluate_episodes(config: RunConfig) -> tuple[dict[str, float], list[Episode]]:
    """Run an evaluation, and return its metrics and its episodes."""
    check_config(config, "evaluate")
    prepare_machine(config)
    options = config.eval
    times = Metrics()
    seed = _seed(config)
    with ExitStack() as stack:
        stack.enter_context(pinning({}))
        console = stack.enter_context(Console(config.logger).open())
        rewards = stack.enter_context(open_rewards(config))
        scoring = Scoring(options, _open_custom_metrics(config, stack))
        model = plan_model(config)
        plan = make_plan(config, model)
        assert plan.engine
        sampling = plan_sampling(config, model, stack.enter_context(open_environments(config)))
        rows = read_rows(config, model.template)
        tasks = sampling.playable(rows.table, "the evaluation data")
        rewards.check(tasks)
        scoring.check(tasks)
        folder = _take_folder(config, stack)
        recorder = stack.enter_context(Recorder.open(plan.settings, folder, console))
        warn_of_unused_options(config, facts_of(plan, model))
        console.say(f"{sampling.example(tasks[0])}\nEvaluating {plan.model_name} on {len(tasks)} prompts")

        planner = MemoryPlanner(replace(plan, known_held_out=len(tasks)), console.say)
        with open_roles(planner, sampling, Timeouts.of(config.recovery)) as roles:
            rollouts = roles.rollouts(roles.start("policy"), rewards, seed)
            with timed(times, "validation"):
                episodes = rollouts.play(tasks, sampling.sampling, options.num_tests_per_prompt, "validation")

        set_aside([*folder.records(), *folder.trackers()], folder.path)
        folder.begin(uuid.uuid4().hex, "eval", config.to_yaml(), 0)
        recorder.begin()
        unscored = {} if "accuracy" in options.metrics else {"reward": None}
        answers = [rollouts.record(episode) | {"dataset": episode.task.dataset} | unscored for episode in episodes]
        folder.write_rows("validation", 0, answers)  # before scoring too, in case a metric fails
        scores = scoring.per_response(episodes)
        scored_answers = [answer | {"metrics": metrics} for answer, metrics in zip(answers, scores, strict=True)]
        folder.write_rows("validation", 0, scored_answers)
        figures = scoring.overall(episodes, scores, verdicts(episodes, rewards, options.env))
        if "accuracy" in options.metrics and "val/accuracy" not in figures:
            log.warning(
                "There is no accuracy, because no single reward says of every response if it is right or wrong."
            )
        recorder.record(0, figures | times)
        console.say(f"{_table(figures)}\nAnswers: {folder.path / 'validation' / 'step_0.jsonl'}")
    return figures | times, episodes


def _open_custom_metrics(config: RunConfig, stack: ExitStack) -> dict[str, RewardPool]:
    """Start a pool for each custom metric that is a function, which is called as a reward is."""
    limits = config.eval.env.model_dump(include={"reward_timeout", "num_workers"})
    pools = {}
    for name, metric in config.eval.custom_metrics.items():
        if not metric.compares_text:
            reward = RewardConfig(reward=metric.type, reward_kwargs=metric.metric_kwargs, **limits)
            pools[name] = stack.enter_context(RewardPool(reward, config.plugins))
    return pools


def read_prompts(config: RunConfig, template: Template) -> dict[str, LoadedData[Task]]:
    """Return the rows of an evaluation, or the training and the validation rows of RL, by their names in messages."""
    if config.algorithm == "eval":
        return {"the evaluation data": read_rows(config, template)}
    training, validation = Loader(config.data, config.data_seed, RowParser.task, template).load()
    return {"data.dataset_name": training, "the validation data": validation}


def read_rows(config: RunConfig, template: Template) -> LoadedData[Task]:
    """Return the rows to evaluate on."""
    return _read(config, template).draw(config.eval.max_samples, _seed(config))


def _seed(config: RunConfig) -> int:
    return config.seed if config.eval.seed is None else config.eval.seed


def _read(config: RunConfig, template: Template) -> LoadedData[Task]:
    """Read `eval.dataset_name`, or else the validation data, or else a held-out split of `data.dataset_name`."""
    data = config.data.model_copy(update={"val_max_samples": None})
    loader = Loader(data, config.data_seed, RowParser.task, template)
    selection = evaluation_selection(config)
    return loader.read(selection) if selection else loader.load()[1]


def _take_folder(config: RunConfig, stack: ExitStack) -> RunFolder:
    """Lock the evaluation's folder, and refuse one that holds a training run."""
    folder = RunFolder(config.log_dir)
    if (owner := folder.owner().get("algorithm", "eval")) != "eval":
        raise UserError(
            f"logger.log_dir: {folder.path} holds a run of {owner}. Give the evaluation another folder or name."
        )
    stack.enter_context(exclusive(folder.path, "logger.log_dir"))
    if config.eval.num_tests_per_prompt > 1 and not config.generation.temperature:
        log.warning(
            "At generation.temperature=0, a prompt's %d responses are all alike.", config.eval.num_tests_per_prompt
        )
    return folder


def _table(figures: Metrics) -> str:
    """Return a line for each metric, with its interval if it has one. Counts of failures are left out if they are 0."""
    width = max(map(len, figures)) - len("val/")
    lines = [""]
    for key, value in figures.items():
        counts_failures = key.endswith(("_timeouts", "_retries", "_truncations", "/timed_out"))
        if (counts_failures and not value) or key.endswith(("accuracy_low", "accuracy_high")):
            continue
        line = f"{key.removeprefix('val/'):<{width}}  {value:.6g}"
        if f"{key}_low" in figures and f"{key}_high" in figures:
            line += f"  (95%: {figures[f'{key}_low']:.4g} to {figures[f'{key}_high']:.4g})"
        lines.append(line)
    return "\n".join(lines)

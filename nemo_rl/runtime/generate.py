"""Answering a file of prompts, one row for each response."""

import logging
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import changed_keys
from nemo_rl.rollouts.episode import Episode
from nemo_rl.runtime.arguments import check_config
from nemo_rl.runtime.evaluation.inputs import seed_of
from nemo_rl.runtime.evaluation.response_rows import generated_row
from nemo_rl.runtime.evaluation.responses import OCCASION
from nemo_rl.runtime.inference import InferenceLaunch, launched
from nemo_rl.runtime.plan.notices import facts_of, warn_of_unused_options
from nemo_rl.runtime.plan.placement import engine_shape
from nemo_rl.tracking.console import Console

log = logging.getLogger("nemo_rl")

# How many times its capacity is asked of an engine, so that it stays busy while one long response holds up the rest.
_READ_AHEAD = 4


def generate(config: RunConfig) -> Generator[dict[str, Any], None, None]:
    """Yield a row for each response, in the order of the prompts: the prompt's own columns, and `response`.

    The model is loaded for the first row, and is freed after the last or when the generator is closed.

    Args:
        config: What `load_config("generate", ...)` returned.

    Example:
        rows = [row for row in nemo_rl.generate(config) if row["stop_reason"] == "stop"]
    """
    check_config(config, "generate")
    return _rows(config)


def _rows(config: RunConfig) -> Generator[dict[str, Any], None, None]:
    with Console(config.logger).open() as console:
        endings: Counter[str] = Counter()
        with launched(config, console.say, _start) as rows:
            for row in rows:
                endings[row["stop_reason"]] += 1
                yield row
        total = endings.total()
        console.say(f"Responses: {total:,}, of which {total - endings['stop']:,} were cut off.")


def _start(launch: InferenceLaunch) -> Iterator[dict[str, Any]]:
    """Read the prompts and load the model. Return the rows that are still to come."""
    config = launch.config
    prompts = launch.read_prompts()
    tasks = prompts.tasks
    warn_of_unused_options(config, facts_of(launch.plan, launch.model))
    _warn_of_records(config)
    launch.say(f"{launch.sampling.example(tasks[0])}\nAnswering {len(tasks)} prompts with {launch.plan.model_name}")

    roles, policy = launch.stack.enter_context(launch.open_engines(len(tasks)))
    rollouts = roles.rollouts(policy, launch.rewards, seed_of(config))
    engine = roles.generation.spec
    replicas = engine_shape(launch.plan.shapes).world_size // engine.workers_per_replica
    ahead = _READ_AHEAD * replicas * engine.options.replica_capacity
    episodes = rollouts.stream(tasks, launch.sampling.sampling, config.eval.num_tests_per_prompt, OCCASION, ahead)

    def as_row(episode: Episode) -> dict[str, Any]:
        task = prompts.as_read[episode.group]
        template = launch.model.template
        return generated_row(episode, task, template, with_reward=config.env.has_a_reward, verdicts=prompts.verdicts)

    return map(as_row, episodes)


def _warn_of_records(config: RunConfig) -> None:
    """Warn of the options that are about a run's folder and its trackers."""
    for key in changed_keys(config):
        if key == "name" or (key.startswith("logger.") and key not in ("logger.console", "logger.level")):
            log.warning("%s has no effect: `generate` writes nothing but its rows.", key)

"""Answering a file of prompts, one row for each response."""

import logging
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from nemo_rl.checkpoint.verification import workers_verify_models
from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import changed_keys
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.models.hub import pinning
from nemo_rl.runtime.arguments import check_config
from nemo_rl.runtime.evaluation.inputs import name_of_rows, read_rows, seed_of
from nemo_rl.runtime.evaluation.response_rows import generated_row
from nemo_rl.runtime.evaluation.responses import OCCASION, Prompts
from nemo_rl.runtime.plan.machine import check_machine
from nemo_rl.runtime.plan.memory.launching import MemoryPlanner
from nemo_rl.runtime.plan.model import plan_model
from nemo_rl.runtime.plan.notices import facts_of, warn_of_unused_options
from nemo_rl.runtime.plan.placement import engine_shape
from nemo_rl.runtime.plan.planning import make_plan
from nemo_rl.runtime.plan.sampling import open_environments, open_rewards, plan_sampling
from nemo_rl.runtime.roles import open_roles
from nemo_rl.tracking.console import Console
from nemo_rl.user_code import import_plugins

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
    import_plugins(config.plugins)
    check_machine(config)
    with Console(config.logger).open() as console:
        stack, rows = _start(config, console)
        endings: Counter[str] = Counter()
        with stack:
            for row in rows:
                endings[row["stop_reason"]] += 1
                yield row
        total = endings.total()
        console.say(f"Responses: {total:,}, of which {total - endings['stop']:,} were cut off.")


@workers_verify_models
def _start(config: RunConfig, console: Console) -> tuple[ExitStack, Iterator[dict[str, Any]]]:
    """Read the prompts and load the model. Return the stack that holds it, and the rows that are still to come."""
    with ExitStack() as stack:
        stack.enter_context(pinning({}))
        rewards = stack.enter_context(open_rewards(config))
        model = plan_model(config)
        plan = make_plan(config, model)
        sampling = plan_sampling(config, model, stack.enter_context(open_environments(config)))
        prompts = Prompts.prepare(read_rows(config, model.template).table, name_of_rows(config), sampling, rewards)
        tasks = prompts.tasks
        warn_of_unused_options(config, facts_of(plan, model))
        _warn_of_records(config)
        console.say(f"{sampling.example(tasks[0])}\nAnswering {len(tasks)} prompts with {plan.model_name}")

        planner = MemoryPlanner(replace(plan, known_held_out=len(tasks)), console.say)
        roles = stack.enter_context(open_roles(planner, sampling, Timeouts.of(config.recovery)))
        rollouts = roles.rollouts(roles.start("policy"), rewards, seed_of(config))
        engine = roles.generation.spec
        replicas = engine_shape(plan.shapes).world_size // engine.workers_per_replica
        ahead = _READ_AHEAD * replicas * engine.options.replica_capacity
        episodes = rollouts.stream(tasks, sampling.sampling, config.eval.num_tests_per_prompt, OCCASION, ahead)
        with_reward = config.env.has_a_reward
        rows = (
            generated_row(episode, prompts.as_read[episode.group], model.template, with_reward=with_reward)
            for episode in episodes
        )
        return stack.pop_all(), rows


def _warn_of_records(config: RunConfig) -> None:
    """Warn of the options that are about a run's folder and its trackers."""
    for key in changed_keys(config):
        if key == "name" or (key.startswith("logger.") and key not in ("logger.console", "logger.level")):
            log.warning("%s has no effect: `generate` writes nothing but its rows.", key)

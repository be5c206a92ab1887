"""Checking a translated recipe as a launch would, with no download and without running the user's or a model's code."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nemo_rl.compat.model_family import local_folder
from nemo_rl.compat.translation import Translation
from nemo_rl.compat.writing import changed_values, with_recipe_keys
from nemo_rl.config.load import validate
from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import nested
from nemo_rl.config.section import is_custom
from nemo_rl.errors import UserError

_NAMES_A_MODEL = re.compile(r"(policy|ppo\.critic|\w+\.teacher)\.model_name|\w+\.env(\.rewards\.[^.]+)?\.reward")
_IS_LOADED_BY_A_PLAN = re.compile(r"\w+\.(loss|advantage)\.name|(policy|ppo\.critic)\.backend")
_REWARD_MODEL = "model:"


def check_launch(translation: Translation) -> str | None:
    """Raise a `UserError` that names the recipe's keys if a launch would refuse the config.

    Returns:
        Why only a part of the plan could be checked, or None if all of it was.
    """
    values = changed_values(translation)
    try:
        config = validate(translation.algorithm, nested(values))
        with _without_notices():
            return _check_plan(config, _without_own_code(values))
    except UserError as error:
        lines = [with_recipe_keys(line, translation) for line in str(error).splitlines()]
        raise UserError("\n".join(lines)) from None


def _check_plan(config: RunConfig, values: dict[str, Any]) -> str | None:
    from nemo_rl.runtime.plan.planning import ModelConfigs, make_plan  # only now, because these import torch
    from nemo_rl.runtime.plan.without_models import check_options, check_workers

    check_options(config)
    if _splits_models_over_unknown_workers(config):
        return "the recipe does not say how many GPUs it has"
    check_workers(validate(config.algorithm, nested(values)))

    for key, name in _model_names(values).items():
        folder = local_folder(name)
        if folder is None:
            return f"{name} is not on this machine, or needs its own code"
        values[key] = values[key].removesuffix(name) + str(folder)  # given a Hub id, a plan would ask the Hub
    for key, adapter in values.items():
        if key.endswith(".lora.init_from") and not Path(adapter).expanduser().is_dir():
            return f"{adapter} is not on this machine"
    make_plan(validate(config.algorithm, nested(values)), ModelConfigs(with_gpus=config.cluster.gpus_per_node != 0))
    return None


def _splits_models_over_unknown_workers(config: RunConfig) -> bool:
    if config.cluster.gpus_per_node is not None or config.cluster.workers_per_node:
        return False
    engines = (config.generation.vllm_cfg, config.generation.sglang_cfg)
    sizes = [*config.policy.layout.sizes, *config.ppo.critic.layout.sizes]
    return max(*sizes, *(engine.workers_per_replica for engine in engines)) > 1


def _model_names(values: dict[str, Any]) -> dict[str, str]:
    """Return the name of each of the run's models, by the key that holds it."""
    names = {key: value for key, value in values.items() if value and _NAMES_A_MODEL.fullmatch(key)}
    return {
        key: name.removeprefix(_REWARD_MODEL)
        for key, name in names.items()
        if key.endswith("model_name") or name.startswith(_REWARD_MODEL)
    }


def _without_own_code(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out the options that would make a plan import a file of the user's or of a model's."""
    own = {key for key, value in values.items() if _IS_LOADED_BY_A_PLAN.fullmatch(key) and is_custom(str(value))}
    return {key: value for key, value in values.items() if key not in {*own, "policy.trust_remote_code"}}


@contextmanager
def _without_notices() -> Iterator[None]:
    """Hide a plan's warnings, which the run itself will give."""
    log = logging.getLogger("nemo_rl")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)

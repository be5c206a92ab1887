"""The config of `nemo-rl chat` and `nemo-rl serve`. It is that of an evaluation without rows, rewards or a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from nemo_rl.config.compose import compose_with_expressions
from nemo_rl.config.environment import EnvConfig
from nemo_rl.config.evaluation import EvalConfig
from nemo_rl.config.load import validate
from nemo_rl.config.masking import mask
from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import changed_keys
from nemo_rl.errors import UserError

_READ_BY_BOTH = ("plugins", "cluster", "policy", "generation", "recovery")
# The sections and keys that each command reads. A request to the server brings its own seed, and may bring tools.
_READ = {"chat": (*_READ_BY_BOTH, "seed"), "serve": (*_READ_BY_BOTH, "eval.env.response_template")}


def load_serving_config(
    command: Literal["chat", "serve"], model: str, path: str | None = None, overrides: Sequence[str] = ()
) -> RunConfig:
    """Read a YAML file, apply the overrides, and check every key and type. `model` becomes `policy.model_name`."""
    if "=" in model and "/" not in model.partition("=")[0] and not Path(model).exists():
        raise UserError(f"the model comes before any key=value, as in `nemo-rl {command} results/sft key=value`")
    implied = [f"policy.model_name={model}"]
    if command == "serve":
        implied.append("generation.endpoint.enabled=true")
    file = Path(path).expanduser() if path else None
    try:
        tree, expressions = compose_with_expressions("eval", file, [*implied, *overrides])
    except UserError as error:
        raise UserError(mask(str(error))) from None
    config = validate(command, tree, expressions)
    if any(override.startswith("policy.model_name=") for override in overrides):
        raise UserError("policy.model_name: the model is the command's first argument, so leave this key out")
    if command == "serve" and not config.generation.endpoint.enabled:
        raise UserError("generation.endpoint.enabled: `nemo-rl serve` is that endpoint, so leave this key out")
    return config


def without_unread_sections(config: RunConfig) -> tuple[RunConfig, list[str]]:
    """Return the config with defaults in all that the command does not read, and the sections that had other values."""
    read = _READ[config.command]
    changed = (key.partition(".")[0] for key in changed_keys(config) if key not in read)
    unread = [section for section in dict.fromkeys(changed) if section not in read]
    defaults = {section: RunConfig.model_fields[section].default for section in unread}
    defaults["eval"] = EvalConfig(env=EnvConfig(reward=None, response_template=config.eval.env.response_template))
    return config.model_copy(update=defaults), unread

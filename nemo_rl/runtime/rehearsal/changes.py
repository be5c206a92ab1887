"""Changing the options of a config that is already loaded."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, TypeVar

from nemo_rl.config.policy import ModelConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.config.section import Section
from nemo_rl.runtime.rehearsal.checklist import Checklist

AnySection = TypeVar("AnySection", bound=Section)


def with_options(section: AnySection, options: Mapping[str, Any]) -> AnySection:
    """Return a copy with these values at these dotted keys. They are not validated, so give each its field's type.

    Loading the config again would not do, because a config's dump hides its secrets.
    """
    for key, value in options.items():
        name, _, rest = key.partition(".")
        changed = with_options(getattr(section, name), {rest: value}) if rest else value
        section = section.model_copy(update={name: changed})
    return section


def trained_models(config: RunConfig) -> dict[str, ModelConfig]:
    """Return the sections that describe a trained model, by their keys."""
    if config.algorithm == "eval":
        return {}
    if config.algorithm == "ppo":
        return {"policy": config.policy, "ppo.critic": config.ppo.critic}
    return {"policy": config.policy}


class Changes:
    """A config that is being changed, and the checklist on which the changes that cost coverage are noted."""

    def __init__(self, config: RunConfig, checklist: Checklist) -> None:
        self.config = config
        self.checklist = checklist

    def set(self, options: Mapping[str, Any]) -> None:
        self.config = with_options(self.config, options)

    def at_most(self, key: str, limit: int) -> None:
        """Lower an option to the limit. One that is null stays so."""
        value = attrgetter(key)(self.config)
        if value is not None:
            self.set({key: min(value, limit)})

    def give_up(self, key: str, value: Any, reason: str) -> None:
        """Set an option, and list it as not covered if the job has another value."""
        if attrgetter(key)(self.config) != value:
            self.set({key: value})
            self.checklist.add_gap(f"{key}: {reason}.")

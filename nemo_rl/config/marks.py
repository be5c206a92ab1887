"""Marks on an option's field, which say when it applies and whether it changes the result.

    class CheckpointConfig(Section):
        save_best: bool = False
        best_metric: Annotated[str | None, unused_when("save_best", False)] = None

A field without marks always applies and changes the result. A mark on a section holds for every option in it.
The warnings about unused options, the check on resuming, `--help` and `docs/options.md` are all made from the marks.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic.fields import FieldInfo

from nemo_rl.config.facts import RunFacts

if TYPE_CHECKING:
    from nemo_rl.config.evaluation import EvalParts
    from nemo_rl.config.policy import ModelConfig
    from nemo_rl.config.run import RunConfig

Mark = TypeVar("Mark")


@dataclass(frozen=True)
class Context:
    """What a condition can look at: the run, and the option that is being asked about."""

    config: "RunConfig"
    facts: RunFacts
    key: str  # the option's dotted key
    section: Any  # the section that has the option as a field

    @property
    def name(self) -> str:
        """The last part of the key."""
        return self.key.rpartition(".")[2]

    @property
    def role(self) -> str:
        """The role that an option of a trained model belongs to."""
        return "critic" if self.key.startswith("ppo.critic.") else "policy"

    @property
    def model(self) -> "ModelConfig":
        """The options of that role's model."""
        return self.config.ppo.critic if self.role == "critic" else self.config.policy


@dataclass(frozen=True)
class UnusedIf:
    """Marks an option that has no effect while `holds` returns true.

    `reason` completes both "KEY has no effect: ..." and "No effect if ...". In it, `{section}.name` stands for the full
    key of `name` in the section that has the field.
    """

    reason: str
    holds: Callable[[Context], object]


@dataclass(frozen=True)
class OnlyIn:
    """Marks an option that only some algorithms read. For an evaluation, `eval_reads` decides if it is given."""

    algorithms: tuple[str, ...]
    reason: str
    eval_reads: Callable[["EvalParts"], bool] | None = None

    def holds(self, run: Context) -> bool:
        if self.eval_reads and run.config.algorithm == "eval":
            return not self.eval_reads(run.config.eval_parts)
        return run.config.algorithm not in self.algorithms


def only_in(*algorithms: str) -> OnlyIn:
    """Mark an option that only these algorithms read."""
    return OnlyIn(algorithms, f"the algorithm is not {' or '.join(algorithms)}")


def unused_when(other: str, value: Any) -> UnusedIf:
    """Mark an option that has no effect when another option of its section has this value."""
    return UnusedIf(f"{{section}}.{other} is {_as_yaml(value)}", lambda run: attrgetter(other)(run.section) == value)


def unused_unless(other: str, value: Any) -> UnusedIf:
    """Mark an option that has an effect only when another option of its section has this value."""
    reason = f"{{section}}.{other} is not {_as_yaml(value)}"
    return UnusedIf(reason, lambda run: attrgetter(other)(run.section) != value)


@dataclass(frozen=True)
class SameResult:
    """Marks an option that may change between a checkpoint and the run that resumes it.

    Such an option sets only a run's length, layout, speed or records. For a mapping of free-form arguments, `only`
    limits the mark to some entries, and `except_for` leaves some out.
    """

    only: tuple[str, ...] | None = None
    except_for: tuple[str, ...] = ()

    def covers(self, entry: str) -> bool:
        """Return whether the mark holds for an entry of a mapping. The empty name stands for the option itself."""
        if entry and self.only is not None:
            return entry in self.only
        return entry not in self.except_for


@dataclass(frozen=True)
class ByContent(SameResult):
    """Marks an option whose own value may change on resuming, because what it leads to is compared in its place.

    That is the rows of a data set, the code of a function, or the size of an update.
    """


@dataclass(frozen=True)
class UsualValue:
    """Marks the value that null stands for where the memory planner does not choose. Setting it raises no warning."""

    value: Any


@dataclass(frozen=True)
class Common:
    """Marks an option that most runs set. `nemo-rl ALGORITHM --help` lists these."""


SAME_RESULT = SameResult()
BY_CONTENT = ByContent()
COMMON = Common()


def reason_at(key: str, condition: OnlyIn | UnusedIf) -> str:
    """Return a condition's reason as it reads for the option or section with this key."""
    section, dot, _ = key.rpartition(".")
    return condition.reason.replace("{section}.", section + dot)


def marks_of(field: FieldInfo, kind: type[Mark]) -> list[Mark]:
    """Return a field's marks of one kind."""
    return [mark for mark in field.metadata if isinstance(mark, kind)]


def conditions_of(field: FieldInfo) -> list[OnlyIn | UnusedIf]:
    """Return the conditions under which a field has no effect, with those on the algorithm first."""
    return [*marks_of(field, OnlyIn), *marks_of(field, UnusedIf)]


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)

"""Answer questions about options from the marks on their fields: which are unused, and which change the result."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from nemo_rl.config.facts import RunFacts
from nemo_rl.config.ignored import IGNORED_KEYS
from nemo_rl.config.marks import Common, Context, OnlyIn, SameResult, UsualValue, conditions_of, marks_of, reason_at
from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import changed_keys, is_section, options
from nemo_rl.config.section import Section


class UnusedOption(NamedTuple):
    key: str  # of an option, or of a section if all of it is unused
    reason: str


def unused_options(config: RunConfig, facts: RunFacts) -> list[UnusedOption]:
    """Return the options that the user has set and that have no effect in this run, each with the reason."""
    fields = dict(options())
    unused = []
    for key in changed_keys(config):
        value = attrgetter(key)(config)
        if any(value == usual.value for usual in marks_of(fields[key], UsualValue)):
            continue
        option = why_unused(key, config, facts)
        if option and option not in unused:
            unused.append(option)
    return unused


def why_unused(key: str, config: RunConfig, facts: RunFacts) -> UnusedOption | None:
    """Return why an option would have no effect in this run, or None if it would have one.

    The outermost section is asked first, so a condition may take for granted that the sections around it are in use.
    """
    section: Section = config
    for own_key, field in fields_along(key):
        if own_key in IGNORED_KEYS:
            return UnusedOption(own_key, IGNORED_KEYS[own_key])
        context = Context(config, facts, own_key, section)
        for condition in conditions_of(field):
            if condition.holds(context):
                return UnusedOption(own_key, reason_at(own_key, condition))
        section = getattr(section, context.name)
    return None


def changes_the_result(key: str) -> bool:
    """Return whether a checkpoint must agree with this key's value. The key may reach into a mapping."""
    return same_result_mark(key) is None


def same_result_mark(key: str) -> SameResult | None:
    """Return the mark that lets a key change on resuming, if there is one. The innermost mark decides."""
    for own_key, field in reversed(list(fields_along(key))):
        entry = key.removeprefix(own_key).removeprefix(".")
        for mark in marks_of(field, SameResult):
            return mark if mark.covers(entry) else None
    return None


def algorithm_reads(algorithm: str, key: str) -> bool:
    """Return whether an option can have an effect in some run of an algorithm."""
    marks = [mark for _, field in fields_along(key) for mark in marks_of(field, OnlyIn)]
    return key not in IGNORED_KEYS and all(algorithm in mark.algorithms for mark in marks)


def common_options(algorithm: str) -> list[tuple[str, FieldInfo]]:
    """Return the options that most runs of an algorithm set, with the required ones first."""
    common = [(key, field) for key, field in options() if marks_of(field, Common) and algorithm_reads(algorithm, key)]
    # The critic has many of the policy's fields, and few runs set them a second time.
    common = [(key, field) for key, field in common if not key.startswith("ppo.critic.")]
    return sorted(common, key=lambda option: not option[1].is_required())


def fields_along(key: str) -> Iterator[tuple[str, FieldInfo]]:
    """Yield the key and field of each section that a dotted key passes through, and then of the option itself."""
    parts = key.split(".")
    section: type[Section] = RunConfig
    depth = 0
    while depth < len(parts):
        field = section.model_fields[parts[depth]]
        depth += 1
        yield ".".join(parts[:depth]), field
        inner = field.annotation
        if get_origin(inner) is dict:  # the next part is a name of the user's, as in `env.rewards.NAME.weight`
            inner = get_args(inner)[1]
            depth += 1
        if not is_section(inner):
            return
        section = inner

"""Accuracy: finding the reward that says whether a response is right, and counting its verdicts."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from nemo_rl.config.environment import EnvConfig
from nemo_rl.environments.interface import ENVIRONMENT
from nemo_rl.environments.rewards import Rewards
from nemo_rl.metrics import Metrics
from nemo_rl.rollouts.episode import Episode

_VERDICT_KEYS = ("correct", "acc", "accuracy")  # under which a reward may return a verdict beside its score


class Verdict(NamedTuple):
    """Whether one response is right, and which reward says so."""

    part: str  # the name of the reward that gave it; a lone one has none
    is_right: bool


def verdicts(episodes: Sequence[Episode], rewards: Rewards, options: EnvConfig) -> list[Verdict | None]:
    """Return each episode's verdict, or None if none of its rewards is simply right or wrong."""
    values: dict[str, list[tuple[Episode, float]]] = defaultdict(list)
    for episode in episodes:
        for part in _parts_of(episode, options):
            if (value := _value(episode, part)) is not None:
                values[part].append((episode, value))
    judges = {part for part, scored in values.items() if _is_right_or_wrong(part, scored, rewards, options)}
    judges |= {name for name, part in options.parts.items() if part.reward == "math"}
    return [_verdict(episode, judges, rewards, options) for episode in episodes]


def accuracy_of(all_verdicts: Sequence[Verdict | None]) -> Metrics:
    """Return `accuracy`, and `accuracy/PART` for each named reward that it comes from.

    If any response lacks a verdict, there is no accuracy and the result is empty.
    """
    given = [verdict for verdict in all_verdicts if verdict]
    if len(given) < len(all_verdicts):
        return {}
    figures = {"accuracy": fmean(verdict.is_right for verdict in given)}
    for part in dict.fromkeys(verdict.part for verdict in given if verdict.part):
        figures[f"accuracy/{part}"] = fmean(verdict.is_right for verdict in given if verdict.part == part)
    return figures


def _parts_of(episode: Episode, options: EnvConfig) -> list[str]:
    """Return the names of all that scored an episode. A plain environment, which gives 0 to all, does not count."""
    chosen = options.choices[str(episode.task.row[options.column]) if options.column else ""]
    scores_itself = chosen.name != "single_turn" or options.agent or options.on_turn or options.user.function
    return [part for part in episode.parts if part != ENVIRONMENT or scores_itself]


def _value(episode: Episode, part: str) -> float | None:
    """Return a part's own verdict if it gave one, and else its score. None if it ran out of time."""
    if part == ENVIRONMENT:
        prefix = "env/"
    elif part:
        prefix = f"reward/{part}/"
    else:
        prefix = "reward/"
    for key in _VERDICT_KEYS:
        if prefix + key in episode.metrics:
            return episode.metrics[prefix + key]
    return episode.parts[part]


def _is_right_or_wrong(part: str, scored: list[tuple[Episode, float]], rewards: Rewards, options: EnvConfig) -> bool:
    """Whether a part gives 1 for right, and 0 or -1 for wrong."""
    values = {value for _, value in scored}
    if not (values <= {0, 1} or values <= {-1, 1}):
        return False
    if part == ENVIRONMENT:  # a judge with a prompt of the user's may have any scale
        return values != {1} or not options.judge.prompt
    if options.parts[part].model or options.parts[part].weight < 0:
        return False
    # On a scale from 1 to 10, nothing but ones means that all were bad.
    return values != {1} or rewards.refuses_nonsense(part, scored[0][0].task, _VERDICT_KEYS)


def _verdict(episode: Episode, judges: set[str], rewards: Rewards, options: EnvConfig) -> Verdict | None:
    """Return an episode's verdict, if exactly one of its rewards can give it. `judges` are the binary rewards."""
    parts = _parts_of(episode, options)
    candidates = [part for part in parts if part in judges]
    if len(parts) > 1:
        # A check of the format is 0 or 1 too. What says "right" is the environment, or has seen the answer.
        candidates = [part for part in candidates if part == ENVIRONMENT or rewards.reads_the_answer(part)]
        built_in = [part for part in candidates if part != ENVIRONMENT and options.parts[part].reward == "math"]
        candidates = built_in or candidates
    if len(candidates) != 1:
        return None
    (part,) = candidates
    name = "" if len(parts) == 1 and not options.rewards else {ENVIRONMENT: "env", "": "reward"}.get(part, part)
    return Verdict(name, _value(episode, part) == 1)

"""What each reward, the environment and shaping have added to an episode's reward, for the run folder."""

import math
from typing import Any

from nemo_rl.config.environment import EnvConfig
from nemo_rl.environments.interface import ENVIRONMENT
from nemo_rl.rollouts.episode import Episode

# In angle brackets like the environment's part, since a reward of the user's may have any plain name.
LONE_REWARD = "<reward>"
LENGTH_PENALTY = "<length penalty>"
SHAPING = "<shaping>"
TIMEOUT = "<time-out>"
FORFEIT = "<forfeit>"


class RewardParts:
    """Divides rewards into their parts, by the weights in a run's `env` section."""

    def __init__(self, options: EnvConfig) -> None:
        self._weights = {name: part.weight for name, part in options.parts.items()}
        if options.gives_rewards:
            self._weights[ENVIRONMENT] = 1.0

    def columns(self, episode: Episode) -> dict[str, Any]:
        """Return each `reward/NAME` before its weight, and `reward_parts` unless one score is the whole reward."""
        columns: dict[str, Any] = {key: value for key, value in episode.metrics.items() if key.startswith("reward/")}
        parts = self._parts(episode)
        if len(parts) > 1 or parts.keys() - {LONE_REWARD, ENVIRONMENT}:
            columns["reward_parts"] = parts
        return columns

    def _parts(self, episode: Episode) -> dict[str, float]:
        """Return the terms that add up to an episode's reward. There are none if no reward applied to it."""
        parts = {}
        for name, weight in self._weights.items():
            if name in episode.parts:
                parts[name or LONE_REWARD] = weight * (episode.parts[name] or 0.0)
        if not parts:
            return {}
        if penalty := episode.metrics.get("length_penalty"):
            parts[LENGTH_PENALTY] = -penalty
        total = sum(parts.values())
        if not math.isclose(total, episode.reward, abs_tol=1e-9):
            failure = TIMEOUT if episode.has_timed_out else FORFEIT
            parts[failure if episode.ranks_last else SHAPING] = episode.reward - total
        return parts

"""The terms of a reward that come from an environment, a time-out or no reward at all."""

import numpy as np
import pytest

from nemo_rl import Episode
from nemo_rl.config.environment import EnvConfig
from nemo_rl.environments.interface import ENVIRONMENT
from nemo_rl.rollouts.reward_parts import RewardParts

TWO = {"rewards": {"a": {"reward": "math", "weight": 2}, "b": {"reward": "math"}}}


@pytest.mark.parametrize(
    ("env", "parts", "metrics", "reward", "expected"),
    [
        ({"reward": "math"}, {ENVIRONMENT: 0, "": 1}, {}, 1, None),
        ({"name": "math"}, {ENVIRONMENT: 1}, {}, 1, None),
        ({"name": "math", "reward": "math"}, {ENVIRONMENT: 3, "": 1}, {}, 4, {"<reward>": 1, "<environment>": 3}),
        (TWO, {ENVIRONMENT: 0, "a": 1}, {}, 2, {"a": 2}),
        (TWO, {ENVIRONMENT: 0}, {}, 0.5, None),
        (TWO, {"a": 1, "b": None}, {"reward_timeouts": 1}, -1, {"a": 2, "b": 0, "<time-out>": -3}),
    ],
)
def test_the_parts_add_up_to_the_reward(env, parts, metrics, reward, expected):
    episode = Episode(None, 0, (), np.zeros(0), np.zeros(0), 0, "stop", {}, metrics, reward=reward, parts=parts)
    assert RewardParts(EnvConfig(**env)).columns(episode).get("reward_parts") == expected

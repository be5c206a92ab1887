"""A list of rewards, as TRL's `reward_funcs` is, turned into the named entries of `env.rewards`."""

import re
from typing import Any

from nemo_rl.config.objects import short_name
from nemo_rl.errors import UserError

# Set beside the list, these apply to every function in it.
_SHARED_KEYS = ("reward_scope", "reward_timeout", "num_workers", "max_calls_per_minute")


def with_named_rewards(env: dict[str, Any], key: str) -> dict[str, Any]:
    """Return an `env` section, which is at `key`, with a list in `reward` moved to `rewards`.

    Each reward is named after its function. An entry of that name in `rewards` gives it more keys, such as `weight`.
    """
    listed = env.get("reward")
    settings = env.get("rewards") or {}
    if not isinstance(listed, list) or not isinstance(settings, dict):
        return env
    if not listed:
        raise UserError(f"{key}.reward: the list of rewards is empty")
    shared = {name: env[name] for name in _SHARED_KEYS if name in env}
    rewards: dict[str, Any] = {}
    for item in listed:
        entry = item if isinstance(item, dict) else {"reward": item}
        name = _free_name(str(entry.get("reward", "math")), rewards)
        if not isinstance(settings.get(name, {}), dict):
            raise UserError(f"{key}.rewards.{name}: this is a section of keys, not a value")
        is_a_model = str(entry.get("reward")).startswith("model:")
        rewards[name] = ({} if is_a_model else shared) | settings.get(name, {}) | entry
    for name in settings:
        if name not in rewards:
            raise UserError(f"{key}.rewards.{name} is not in the list of rewards, which has: {', '.join(rewards)}")
    others = {name: value for name, value in env.items() if name not in shared}
    return others | {"reward": None, "rewards": rewards}


def _free_name(reward: str, taken: dict[str, Any]) -> str:
    """Return a name for a reward's metrics. A second `lambda` becomes `lambda_2`."""
    base = "model" if reward.startswith("model:") else short_name(reward).rpartition(":")[2]
    base = re.sub(r"[^\w-]", "_", base)
    name = base
    number = 1
    while name in taken:
        number += 1
        name = f"{base}_{number}"
    return name

"""The program that runs in NeMo Gym's Python. It starts Gym's servers, and asks its agents to play.

The files of this folder import each other, `nrl_worker` and Gym, and nothing of `nemo_rl`.
"""

import importlib.util
import os
import signal
from typing import Any

from nrl_worker import Json, Refusal, serve


def load(settings: Json) -> Any:
    """Return the player of the servers that Gym's config describes."""
    if not importlib.util.find_spec("nemo_gym"):
        raise Refusal(".python: NeMo Gym is not installed there")
    from nrl_player import Player

    return Player(settings["config"])


if __name__ == "__main__":
    # Ray reads these when it is imported, here and in each server. Without the first it listens on an outward address.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
    try:
        serve(load)
    finally:
        os.killpg(0, signal.SIGKILL)  # if the run was killed, nobody else ends the servers and their children

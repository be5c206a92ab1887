"""A run folder of any length, filled with random numbers and words."""

import random

from nemo_rl.tracking.run_folder import RunFolder
from tests.support.runs import write_rows

KEYS = ["train/reward", "train/entropy", "time/step", "time/train", *(f"train/other_{index}" for index in range(46))]


def write_long_run(path, steps, rollouts_every=1):
    """A step has 50 metrics, and 8 groups of 8 responses of 1,000 characters."""
    dice, folder = random.Random(0), RunFolder(path)
    path.mkdir()
    folder.begin("id", "grpo", "policy: {model_name: random}\nseed: 1\n", 0)
    write_rows(folder.metrics, ({"step": step} | {key: dice.random() for key in KEYS} for step in range(1, steps + 1)))
    for step in range(rollouts_every, steps + 1, rollouts_every):
        rows = [
            {"group": index // 8, "prompt": f"prompt {index // 8}", "response": dice.randbytes(334).hex(" ")[:1000]}
            | {"reward": dice.random(), "advantage": dice.gauss(), "stop_reason": "stop"}
            for index in range(64)
        ]
        folder.write_rows("rollouts", step, rows)
    return path

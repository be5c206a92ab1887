"""Teach a small model sums with PPO. It takes the arguments of `nemo-rl ppo`, and needs none."""

import sys
from pathlib import Path

from nemo_rl.cli import main

if __name__ == "__main__":
    default = Path(__file__).parent / "configs" / "ppo.yaml"
    sys.exit(main(["ppo", "--config", str(default), *sys.argv[1:]]))  # a later --config wins

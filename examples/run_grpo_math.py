"""Teach a small model sums with GRPO. It takes the arguments of `nemo-rl grpo`, and needs none."""

import sys
from pathlib import Path

from nemo_rl.cli import main

if __name__ == "__main__":
    default = Path(__file__).parent / "configs" / "grpo_math.yaml"
    sys.exit(main(["grpo", "--config", str(default), *sys.argv[1:]]))  # a later --config wins

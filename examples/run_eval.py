"""Evaluate a small model on sums. It takes the arguments of `nemo-rl eval`, and needs none."""

import sys
from pathlib import Path

from nemo_rl.cli import main

if __name__ == "__main__":
    default = Path(__file__).parent / "configs" / "eval.yaml"
    sys.exit(main(["eval", "--config", str(default), *sys.argv[1:]]))  # a later --config wins

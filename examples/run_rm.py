"""Train a reward model on right and wrong sums. It takes the arguments of `nemo-rl rm`, and needs none."""

import sys
from pathlib import Path

from nemo_rl.cli import main

if __name__ == "__main__":
    default = Path(__file__).parent / "configs" / "rm.yaml"
    sys.exit(main(["rm", "--config", str(default), *sys.argv[1:]]))  # a later --config wins

"""Teach a small model to prefer right sums with DPO. It takes the arguments of `nemo-rl dpo`, and needs none."""

import sys
from pathlib import Path

from nemo_rl.cli import main

if __name__ == "__main__":
    default = Path(__file__).parent / "configs" / "dpo.yaml"
    sys.exit(main(["dpo", "--config", str(default), *sys.argv[1:]]))  # a later --config wins

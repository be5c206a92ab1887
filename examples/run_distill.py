"""Distil a larger model into a small one. It takes the arguments of `nemo-rl distill`, and needs none."""

import sys
from pathlib import Path

from nemo_rl.cli import main

if __name__ == "__main__":
    default = Path(__file__).parent / "configs" / "distill.yaml"
    sys.exit(main(["distill", "--config", str(default), *sys.argv[1:]]))  # a later --config wins

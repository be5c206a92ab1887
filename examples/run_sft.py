"""Fine-tune a small model on worked sums. It takes the arguments of `nemo-rl sft`, and needs none."""

import sys
from pathlib import Path

from nemo_rl.cli import main

if __name__ == "__main__":
    default = Path(__file__).parent / "configs" / "sft.yaml"
    sys.exit(main(["sft", "--config", str(default), *sys.argv[1:]]))  # a later --config wins

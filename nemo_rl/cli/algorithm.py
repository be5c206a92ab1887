"""The commands that run an algorithm."""

import argparse
import gc
from functools import cache
from typing import Any

import nemo_rl
from nemo_rl.cli.config import add_config_arguments
from nemo_rl.runtime.lifecycle.stopping import Stop

SUMMARIES = {
    "sft": "Fine-tune a model on conversations or plain text.",
    "dpo": "Align a model on preference pairs with DPO or IPO.",
    "rm": "Train a reward model on preference pairs.",
    "grpo": "Train a model on a reward with GRPO, or another method that needs no critic.",
    "ppo": "Train a model on a reward with PPO.",
    "distill": "Train a model to sample as a teacher would, alone or beside a reward.",
    "eval": "Score a model, an export or a checkpoint on held-out prompts.",
}

add_arguments = add_config_arguments


def run(args: argparse.Namespace) -> None:
    config = nemo_rl.load_config(args.command, args.config, args.overrides)  # before torch is imported
    if args.command == "eval":
        _imported("evaluate")(config)
    else:
        with Stop.listen(None):  # on a shared file system the imports take minutes, and a job can be preempted in them
            _imported("train")(config, loop=args.loop)


@cache
def _imported(name: str) -> Any:
    """The objects that torch and transformers make never die, and the collector would spend seconds walking them."""
    gc.disable()
    try:
        return getattr(nemo_rl, name)
    finally:
        gc.freeze()
        gc.enable()

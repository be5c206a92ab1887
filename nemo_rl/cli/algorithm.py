"""The commands that run an algorithm."""

import argparse

from nemo_rl.cli.config import add_config_arguments

SUMMARIES = {
    "sft": "Fine-tune a model on conversations or plain text.",
    "dpo": "Align a model on preference pairs with DPO or IPO.",
    "rm": "Train a reward model on preference pairs.",
    "grpo": "Train a model on a reward with GRPO.",
    "ppo": "Train a model on a reward with PPO.",
    "eval": "Score a model, an export or a checkpoint on held-out prompts.",
}

add_arguments = add_config_arguments


def run(args: argparse.Namespace) -> None:
    import nemo_rl

    config = nemo_rl.load_config(args.command, args.config, args.overrides)  # before torch is imported
    (nemo_rl.evaluate if args.command == "eval" else nemo_rl.train)(config)

"""Train a model with GRPO."""

import argparse

from nemo_rl.cli.config import add_config_arguments

add_arguments = add_config_arguments


def run(args: argparse.Namespace) -> None:
    from nemo_rl.config.load import load_config

    config = load_config("grpo", args.config, args.overrides)  # a typo is reported before torch is imported

    from nemo_rl.algorithms.grpo import train

    train(config)

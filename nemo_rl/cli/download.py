"""Fetch the models, data and engine that a run needs, so that it can run with HF_HUB_OFFLINE=1."""

import argparse

from nemo_rl.cli import config as config_command

add_arguments = config_command.add_arguments


def run(args: argparse.Namespace) -> None:
    from nemo_rl.config.load import load_config

    # Load the config before torch is imported, so that a mistake in it is reported at once.
    config = load_config(args.algorithm, args.config, args.overrides)
    from nemo_rl.runtime.plan.download import download

    for line in download(config):
        print(line, flush=True)

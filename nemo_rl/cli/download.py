"""Fetch the models, data and engine that a run needs, and tokenise its rows, so that it starts quickly and offline."""

import argparse

from nemo_rl.cli import config as config_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config_command.add_arguments(parser)
    parser.add_argument("--no-tokenize", action="store_true", help="only fetch, and leave the rows to the run")


def run(args: argparse.Namespace) -> None:
    from nemo_rl.config.load import load_config

    # Load the config before torch is imported, so that a mistake in it is reported at once.
    config = load_config(args.algorithm, args.config, args.overrides)
    from nemo_rl.runtime.plan.download import download

    for line in download(config, tokenize=not args.no_tokenize):
        print(line, flush=True)

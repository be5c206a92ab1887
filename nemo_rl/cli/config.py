"""Check a config's keys and types, and print it with every default filled in."""

import argparse
import sys


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments from which every command builds its config."""
    parser.add_argument("--config", metavar="FILE", help="a YAML file of options")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="options that override the file's"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("algorithm", help="sft, dpo, kto, rm, grpo, ppo, distill, eval or generate")
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from nemo_rl.config.load import load_config

    # In UTF-8 whatever the locale, as a config file is read.
    sys.stdout.buffer.write(load_config(args.algorithm, args.config, args.overrides).to_yaml().encode())

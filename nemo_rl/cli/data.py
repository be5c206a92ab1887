"""Show rows as they will be trained or prompted, with counts and lengths. It loads no weights."""

import argparse
import os
import re
import sys

from nemo_rl.cli import config
from nemo_rl.tracking.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config.add_arguments(parser)
    parser.add_argument(
        "--rows", type=_ranges, default="1-10", help="which to show: 7, 1-10 (the default), 3,20- or all"
    )
    parser.add_argument("--validation", action="store_true", help="show validation rows in place of training rows")


def run(args: argparse.Namespace) -> None:
    from nemo_rl.config.load import load_config

    loaded = load_config(args.algorithm, args.config, args.overrides)  # before torch is imported

    from nemo_rl.runtime.preview import preview

    try:
        for text in preview(loaded, args.rows, validation=args.validation):
            print(printable(text), flush=True)
    except BrokenPipeError:  # `head` or a pager has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more as it exits


def _ranges(text: str) -> list[range]:
    """Read positions that count from 1."""
    ranges = []
    for part in ("1-" if text == "all" else text).split(","):
        found = re.fullmatch(r"\s*([1-9]\d{0,17})(?:(-)([1-9]\d{0,17})?)?\s*", part)
        if not found or int(found[3] or found[1]) < int(found[1]):
            raise argparse.ArgumentTypeError(f"{part!r} is no row from 1 on, and no range such as 1-10")
        last = int(found[3] or sys.maxsize) if found[2] else int(found[1])
        ranges.append(range(int(found[1]) - 1, last))
    return ranges

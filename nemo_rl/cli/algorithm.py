"""The commands that run an algorithm."""

import argparse
import gc
import json
import textwrap
from functools import cache
from typing import Any

import nemo_rl
from nemo_rl.cli.config import add_config_arguments
from nemo_rl.config.meaning import common_options
from nemo_rl.runtime.lifecycle.stopping import Stop

SUMMARIES = {
    "sft": "Fine-tune a model on conversations or plain text.",
    "dpo": "Align a model on preference pairs with DPO, IPO, SimPO, CPO or ORPO.",
    "kto": "Align a model on responses that are each marked good or bad.",
    "rm": "Train a reward model on preference pairs.",
    "grpo": "Train a model on a reward with GRPO, or another method that needs no critic.",
    "ppo": "Train a model on a reward with PPO.",
    "distill": "Train a model to sample as a teacher would, alone or beside a reward.",
    "eval": "Score a model, an export or a checkpoint on held-out rows or on lm-eval's tasks.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    algorithm = parser.prog.split()[-1]  # the parser is that of `nemo-rl ALGORITHM`
    parser.epilog = _describe_common_options(algorithm)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


def run(args: argparse.Namespace) -> None:
    config = nemo_rl.load_config(args.command, args.config, args.overrides)  # before torch is imported
    if args.command == "eval":
        _imported("evaluate")(config)
    else:
        with Stop.listen(None):  # on a shared file system the imports take minutes, and a job can be preempted in them
            _imported("train")(config, loop=args.loop)


def _describe_common_options(algorithm: str) -> str:
    """Return the end of the command's help: the keys that most runs set, each with its default and its meaning."""
    lines = ["keys that most runs set, with their defaults:"]
    for key, field in common_options(algorithm):
        default = "(required)" if field.is_required() else json.dumps(field.get_default(call_default_factory=True))
        lines.append(f"  {key}={default}")
        meaning = " ".join(str(field.description).split())
        lines += textwrap.wrap(meaning, width=80, initial_indent=" " * 6, subsequent_indent=" " * 6)
    lines += ["", f"docs/options.md explains every key, and `nemo-rl config {algorithm} ...` prints them all."]
    return "\n".join(lines)


@cache
def _imported(name: str) -> Any:
    """Import one of the package's functions, with the garbage collector paused.

    The objects that torch and transformers create on import live forever, and scanning them would take seconds.
    """
    gc.disable()
    try:
        return getattr(nemo_rl, name)
    finally:
        gc.freeze()
        gc.enable()

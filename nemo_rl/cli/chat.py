"""Chat with a model, an adapter or a run in the terminal."""

import argparse
import os
import sys
from contextlib import redirect_stdout

from nemo_rl.cli.serve import add_model_arguments, say
from nemo_rl.runtime.lifecycle.stopping import Stop


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.epilog = (
        "Keys such as generation.temperature=0.7 and generation.max_new_tokens=512 say how to sample. Piped input has "
        "a message on each line. docs/serving.md has the other keys."
    )


def run(args: argparse.Namespace) -> None:
    from nemo_rl.config.serving import load_serving_config

    config = load_serving_config("chat", args.model, args.config, args.overrides)  # before torch is imported
    output = sys.stdout
    with Stop.listen(None), redirect_stdout(sys.stderr):  # standard output is for the answers alone
        from nemo_rl.runtime.serving.conversation import Conversation
        from nemo_rl.runtime.serving.launch import open_model
        from nemo_rl.runtime.serving.terminal import Terminal

        with open_model(config, say) as model:
            try:
                Terminal(Conversation(model, args.system, config.seed), output).run()
            except BrokenPipeError:  # the reader has had enough, as `head` does. Python flushes once more as it exits.
                os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())

"""Serve a model, an adapter or a run through OpenAI's API."""

import argparse

from nemo_rl.cli.config import add_config_arguments
from nemo_rl.runtime.lifecycle.stopping import Stop
from nemo_rl.tracking.text import printable


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `chat` and `serve` share."""
    parser.add_argument("model", metavar="MODEL", help="a Hub id, or a model, adapter, run folder or checkpoint")
    add_config_arguments(parser)


def say(text: str) -> None:
    """Show a line at once, also where the output goes to a file or a pipe."""
    print(printable(text), flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.epilog = (
        "It listens at generation.endpoint.host=127.0.0.1 and generation.endpoint.port=8000. Any other host needs "
        "generation.endpoint.api_key. docs/serving.md has the other keys."
    )


def run(args: argparse.Namespace) -> None:
    from nemo_rl.config.serving import load_serving_config

    config = load_serving_config("serve", args.model, args.config, args.overrides)  # before torch is imported
    options = config.generation.endpoint
    with Stop.listen(None):
        from nemo_rl.rollouts.endpoint.server import listen
        from nemo_rl.runtime.serving.launch import open_model
        from nemo_rl.runtime.serving.server import serve

        with listen(options) as listener, open_model(config, say) as model:
            serve(model, listener, options.api_key, say)

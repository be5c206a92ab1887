"""Answer a file of prompts, and print each response as a line of JSON with its row's own columns."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from typing import TextIO

import nemo_rl
from nemo_rl.cli.config import add_config_arguments

_STDOUT = 1
_STDERR = 2
_EXAMPLE = """example:
  nemo-rl generate policy.model_name=results/sft data.dataset_name=prompts.jsonl \\
    generation.max_new_tokens=256 eval.num_tests_per_prompt=4 > responses.jsonl

It takes the keys of `nemo-rl eval` for the model, the data and sampling. With eval.env.reward, a row has a reward."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.epilog = _EXAMPLE
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


def run(args: argparse.Namespace) -> None:
    with _standard_output_for_rows() as output:
        config = nemo_rl.load_config("generate", args.config, args.overrides)  # before torch is imported
        with closing(nemo_rl.generate(config)) as rows:
            for row in rows:
                try:
                    output.write(json.dumps(row) + "\n")
                    output.flush()
                except BrokenPipeError:  # `head` or a pager has seen enough
                    return


@contextmanager
def _standard_output_for_rows() -> Iterator[TextIO]:
    """Yield standard output, and send all else that would go there to standard error.

    That includes what libraries in C and child processes write, as the engines' do.
    """
    stdout = sys.stdout
    stdout.flush()
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        if not _is_the_real_one(stdout):
            yield stdout
            return
        output = os.fdopen(os.dup(_STDOUT), "w", encoding="ascii")
        stack.enter_context(suppress(BrokenPipeError))  # from closing it with a row that could not be written
        stack.enter_context(output)
        stack.callback(os.dup2, output.fileno(), _STDOUT)
        stack.callback(stdout.flush)
        os.dup2(_STDERR, _STDOUT)
        yield output


def _is_the_real_one(stream: TextIO) -> bool:
    """Whether a stream is the process's standard output, and not one that a caller of `main` has put in its place."""
    try:
        return stream.fileno() == _STDOUT
    except (OSError, ValueError):
        return False

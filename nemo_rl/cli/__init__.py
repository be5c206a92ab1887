"""The `nemo-rl` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import errno
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

from nemo_rl.cli import (
    algorithm,
    chat,
    compare,
    config,
    data,
    doctor,
    download,
    export,
    generate,
    import_,
    plan,
    rehearse,
    report,
    score,
    serve,
)
from nemo_rl.config.masking import mask, masked_output
from nemo_rl.errors import RunError, UserError
from nemo_rl.tracking.text import printable

COMMANDS = dict.fromkeys(algorithm.SUMMARIES, algorithm)
COMMANDS |= {"config": config, "data": data, "download": download, "score": score, "export": export}
COMMANDS |= {"plan": plan, "rehearse": rehearse, "report": report, "doctor": doctor, "import": import_}
COMMANDS |= {"generate": generate, "compare": compare, "chat": chat, "serve": serve}


def main(argv: Sequence[str] | None = None, *, loop: Callable[[Any], object] | None = None) -> int:
    """Run one command and return its exit status: 2 for a mistake in the input, 1 for a fault, 130 for Ctrl-C.

    Args:
        argv: The command's words, such as `["grpo", "--config", "run.yaml"]`. The default is the process's.
        loop: A training loop of your own, as for `nemo_rl.train`.

    Example:
        sys.exit(nemo_rl.main(["grpo", *sys.argv[1:]], loop=my_loop))
    """
    args = _parse(sys.argv[1:] if argv is None else list(argv))
    args.loop = loop
    try:
        with masked_output():
            COMMANDS[args.command].run(args)
    except (UserError, RunError) as error:
        from nemo_rl.config.logger import is_debugging

        if is_debugging():
            _print_error(traceback.format_exc())
        _print_error(f"error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        _print_error("Interrupted.")
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            where = error.filename or f"a folder that this command writes to, such as TMPDIR ({tempfile.gettempdir()})"
            _print_error(f"error: there is no room left for {where}")
            return 1
        sys.excepthook = _print_traceback  # Python's own would show the hidden values in its messages
        raise
    return 0


def _print_error(text: str) -> None:
    with suppress(OSError):  # the terminal may have hung up
        print(printable(mask(text)), file=sys.stderr)


def _print_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    _print_error("".join(traceback.format_exception(kind, error, frames)).rstrip())


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="nemo-rl",
        description="Post-training for language models.",
        epilog="`nemo-rl COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = algorithm.SUMMARIES.get(name) or str(module.__doc__).splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    if not argv:
        parser.exit(2, parser.format_help())
    command = argv[0] if argv[0] in COMMANDS else parser.parse_args(argv[:1]).command
    # Overrides may stand on both sides of --config, which only a parser without subcommands accepts.
    args, unknown = commands.choices[command].parse_known_intermixed_args(argv[1:], argparse.Namespace(command=command))
    if unknown:
        message = f"unrecognized arguments: {' '.join(unknown)}"
        if "overrides" in args:  # TRL's users write `--learning_rate 1e-5`
            message += ". Options are written as key=value, with no dashes before them."
        commands.choices[command].error(message)
    return args


class _PrintVersion(argparse.Action):
    """Looks the version up only when it is asked for, which keeps the other commands' start quick."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata

        print(f"nemo-rl {metadata.version('nemo-rl')}")
        parser.exit()

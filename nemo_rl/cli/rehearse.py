"""Run a shrunken copy of a job on this machine, and check it against transformers. It downloads no weights."""

import argparse
import signal

from nemo_rl.cli import config as config_command
from nemo_rl.errors import RunError, UserError
from nemo_rl.tracking.text import printable

add_arguments = config_command.add_arguments


def run(args: argparse.Namespace) -> None:
    from nemo_rl.config.load import load_config

    config = load_config(args.algorithm, args.config, args.overrides)  # before torch is imported

    from nemo_rl.runtime.rehearsal.rehearse import rehearse

    # A job that is cancelled must still remove its temporary folder, as after Ctrl-C.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        checklist = rehearse(config, args.loop, _say)
    finally:
        signal.signal(signal.SIGTERM, previous)
    _say(f"{checklist}\n")
    if not checklist.failed:
        _say(f"The rehearsal passed all {len(checklist.passed)} checks.")
        return
    first = checklist.failed[0]
    summary = f"the rehearsal failed at `{first.check}`: {first.cause}"
    raise UserError(summary) if first.is_the_users else RunError(summary)


def _say(text: str) -> None:
    print(printable(text), flush=True)

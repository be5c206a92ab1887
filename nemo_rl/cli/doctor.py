"""Show what this machine can run, and how to install the rest."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, since this command takes no arguments."""


def run(args: argparse.Namespace) -> None:
    import rich.console
    from rich.table import Table

    from nemo_rl.runtime.plan.doctor import examine
    from nemo_rl.tracking.text import printable

    table = Table(box=None, show_header=False)
    table.add_column(overflow="fold", no_wrap=True)  # what was checked
    table.add_column(overflow="fold", no_wrap=True)  # whether it works
    table.add_column(overflow="fold")  # the details
    for check in examine():
        if check.works:
            table.add_row(check.name, "ok", printable(check.detail))
        else:
            table.add_row(check.name, "no", printable(check.detail), style="yellow")
    rich.console.Console(markup=False, emoji=False, highlight=False).print(table)

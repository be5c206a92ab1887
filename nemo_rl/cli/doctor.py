"""Show what this machine can run, and how to install the rest."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    import rich.console
    from rich.table import Table

    from nemo_rl.runtime.plan.doctor import examine
    from nemo_rl.tracking.text import printable

    table = Table(box=None, show_header=False)
    for column in range(3):
        table.add_column(overflow="fold", no_wrap=column < 2)
    for check in examine():
        table.add_row(
            check.name, "ok" if check.works else "no", printable(check.detail), style=None if check.works else "yellow"
        )
    rich.console.Console(markup=False, emoji=False, highlight=False).print(table)

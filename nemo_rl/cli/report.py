"""Write one HTML file with the curves, warnings, rollouts and configs of one or several runs."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="LOG_DIR", help="a run's folder; it may be running")
    parser.add_argument("-o", "--out", type=Path, help="default: report.html in the run's folder, or here for several")
    parser.add_argument("--steps", nargs="+", type=int, metavar="N", help="include only these steps' rollouts")


def run(args: argparse.Namespace) -> None:
    from nemo_rl.errors import UserError
    from nemo_rl.tracking.report import write_report

    folders = [folder.expanduser() for folder in args.folders]
    default_folder = folders[0] if len(folders) == 1 else Path()
    out = (args.out or default_folder / "report.html").expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out: {out} is not the name of an HTML file")
    write_report(folders, out, args.steps)
    print(f"Wrote {out}")

"""Show the curves, warnings, rollouts and configs of one or several runs, as an HTML file or as a live page."""

import argparse
from pathlib import Path

from nemo_rl.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="LOG_DIR", help="a run's folder; it may be running")
    parser.add_argument("-o", "--out", type=Path, help="default: report.html in the run's folder, or here for several")
    parser.add_argument("--steps", nargs="+", type=int, metavar="N", help="include only these steps' rollouts")
    parser.add_argument("--watch", action="store_true", help="serve a page on loopback that follows the runs")
    parser.add_argument("--port", type=int, help="for --watch; default: a free one")


def run(args: argparse.Namespace) -> None:
    folders = [folder.expanduser() for folder in args.folders]
    if args.watch:
        _watch(folders, args)
    else:
        _write(folders, args)


def _write(folders: list[Path], args: argparse.Namespace) -> None:
    from nemo_rl.tracking.report import write_report

    if args.port is not None:
        raise UserError("--port needs --watch")
    default_folder = folders[0] if len(folders) == 1 else Path()
    out = (args.out or default_folder / "report.html").expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out: {out} is not the name of an HTML file")
    write_report(folders, out, args.steps)
    print(f"Wrote {out}")


def _watch(folders: list[Path], args: argparse.Namespace) -> None:
    from nemo_rl.tracking.report.live import LiveReport

    if args.out:
        raise UserError("--out: --watch writes no file")
    if args.steps:
        raise UserError("--steps: with --watch, the page offers every step")
    with LiveReport(folders, args.port or 0) as server:
        for folder in server.folders:
            if not folder.has_begun():
                print(f"No run has begun in {folder.path} yet. The page will show it when one does.")
        print(f"The report is at {server.url} until you press Ctrl-C.", flush=True)
        server.serve_forever()

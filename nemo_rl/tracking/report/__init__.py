"""The HTML report of one or more runs: a single file that loads nothing, or in `live` a page that follows them."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from string import Template

from nemo_rl.tracking.report.contents import Json, describe_runs, encode, require_runs, run_folders
from nemo_rl.tracking.run_folder import replace_text

_SCRIPTS = ("vendor/uPlot.iife.min.js", "elements.js", "resumes.js", "curves.js", "rollouts.js", "live.js", "page.js")
_STYLES = ("vendor/uPlot.min.css", "page.css")


def write_report(paths: Sequence[Path], out: Path, steps: Sequence[int] | None = None) -> None:
    """Write the report of these run folders to `out`. With `steps`, it holds only those steps' rollouts."""
    folders = run_folders(paths)
    require_runs(folders, steps)
    replace_text(out, render_page(describe_runs(folders, steps)))


def render_page(runs: list[Json] | None) -> str:
    """Return the page that shows these runs. With None, the page keeps asking its server for them."""
    script = "\n".join([f"/* uPlot\n{_read('vendor/uPlot.LICENSE')}*/", *map(_read, _SCRIPTS)])
    return Template(_read("page.html")).substitute(
        style="\n".join(map(_read, _STYLES)),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),  # the page allows only this script to run
        may_connect_to="'self'" if runs is None else "'none'",
        runs=encode(runs),
    )


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")

"""The HTML report of one or more runs. It is a single file that loads nothing from the network."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from string import Template

from nemo_rl.tracking.report.contents import describe_runs, encode
from nemo_rl.tracking.run_folder import replace_text

_SCRIPTS = ("vendor/uPlot.iife.min.js", "elements.js", "curves.js", "rollouts.js", "page.js")
_STYLES = ("vendor/uPlot.min.css", "page.css")


def write_report(folders: Sequence[Path], out: Path, steps: Sequence[int] | None = None) -> None:
    """Write the report of these run folders to `out`. With `steps`, it holds only those steps' rollouts."""
    script = "\n".join([f"/* uPlot\n{_read('vendor/uPlot.LICENSE')}*/", *map(_read, _SCRIPTS)])
    page = Template(_read("page.html")).substitute(
        style="\n".join(map(_read, _STYLES)),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),  # the page allows only this script to run
        runs=encode(describe_runs(folders, steps)),
    )
    replace_text(out, page)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")

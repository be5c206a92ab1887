"""A run outlives the terminal or the pipe that it writes to."""

import os
import pty
import subprocess
import sys

import pytest

SCRIPT = """
import sys
from pathlib import Path
from nemo_rl.config.logger import LoggerConfig
from nemo_rl.tracking.console import Console

with Console(LoggerConfig()).open() as console:
    console.write_to(Path(sys.argv[1]))
    console.say("ready")
    sys.stdin.read()
    console.say("saving")
    print("from a plugin", file=sys.stderr, flush=True)
    console.say("saved")
"""


@pytest.mark.parametrize("connect", [pty.openpty, os.pipe], ids=["terminal", "pipe"])
def test_the_console_goes_on_after_a_hang_up(connect, tmp_path):
    ours, theirs = connect()
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b"ready" not in shown:
            shown += (piece := os.read(ours, 1000))
            assert piece, shown
        os.close(ours)
    assert process.returncode == 0
    assert (tmp_path / "training.log").read_text().endswith("saved\n")

"""A plugin with which each Ray worker leaves a file `ROLE.PID` in `NRL_MARKS`, so that a test can find it."""

import os
import sys
from pathlib import Path


def _mark(worker, role):
    build = worker.__init__

    def marked(self, *arguments):
        Path(os.environ["NRL_MARKS"], f"{role}.{os.getpid()}").touch()
        build(self, *arguments)

    worker.__init__ = marked


if "ray" in sys.modules and sys.modules["ray"].is_initialized():
    from nemo_rl.models.generation.worker import EngineWorker
    from nemo_rl.models.policy.worker import PolicyWorker

    _mark(PolicyWorker, "trainer")
    _mark(EngineWorker, "engine")

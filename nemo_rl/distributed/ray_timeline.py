"""Exporting Ray's timeline of the calls to workers."""

import json
import time
from pathlib import Path

import ray

_REPORT_SECONDS = 1.5  # workers tell Ray of their calls once a second


def write_timeline(path: Path, since: float) -> None:
    """Write the events since a Unix time to a file in Chrome's trace format."""
    time.sleep(_REPORT_SECONDS)
    path.write_text(json.dumps([event for event in ray.timeline() if event["ts"] >= since * 1e6]), encoding="utf-8")

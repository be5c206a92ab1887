"""Removing the files of the cache that no run needs, so that it does not grow for ever.

Every edit of a data file leaves old entries behind, and so does every day under a template that writes the date.
"""

import re
import time
from contextlib import suppress
from pathlib import Path

_UNUSED_SECONDS = 30 * 24 * 3600
_ABANDONED_SECONDS = 600  # a writer only copies finished results, so it never pauses for this long
# `data.cache_dir` may hold the user's own files too.
_OUR_NAME = re.compile(r"[a-z-]+-[0-9a-f]{32}\.entry(?P<unfinished>\.\w+\.partial)?")


def remove_unused_files(folder: Path) -> None:
    """Remove the entries that nobody has read for a month, and the unfinished files of writers that were killed."""
    for file in folder.iterdir():
        name = _OUR_NAME.fullmatch(file.name)
        if not name:
            continue
        limit = _ABANDONED_SECONDS if name["unfinished"] else _UNUSED_SECONDS
        with suppress(OSError):  # its writer, or another process like this one, was quicker
            if time.time() - file.stat().st_mtime > limit:
                file.unlink()

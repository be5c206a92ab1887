"""A UTF-8 text file, read in pieces whose line and size are known."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from nemo_rl.data.readers import limits
from nemo_rl.errors import UserError

_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")  # as they come out of the UTF-8 decoder
_SKIP_CHARACTERS = 2**16


class TextFile:
    """Counts the lines and bytes that are read, and names the line of any byte that is not UTF-8."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.name = name
        self.line = 1  # the line that the next character is on
        self.bytes_read = 0
        self._file = file

    def read(self, characters: int) -> str:
        return self._count(self._file.read(characters))

    def read_line(self, characters: int | None = None) -> str:
        """Read to the end of the line, but by default no further than it takes to see that a row is too long."""
        return self._count(self._file.readline(characters or limits.MAX_ROW_BYTES + 1))

    def go_to_line(self, line: int) -> None:
        """Go back to the start of the file, and skip to this line."""
        self._file.seek(0)
        self.line = 1
        while self.line < line:
            if not self.read_line(_SKIP_CHARACTERS):
                break

    def location(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def _count(self, text: str) -> str:
        """Add a text that was just read to the counts, and return it. Refuse it if it was not UTF-8."""
        try:
            self.bytes_read += len(text) if text.isascii() else len(text.encode())
        except UnicodeEncodeError as error:
            line = self.line + text.count("\n", 0, error.start)
            problem = "not UTF-8 text"
            if text.startswith(_UTF16_MARKS):
                problem = 'not UTF-8 but UTF-16, which Excel calls "Unicode text"'
            raise UserError(f"{self.location(line)}: {problem}; save the file as UTF-8") from None
        if self.line == 1 and "\0" in text[:2]:
            raise UserError(f"{self.location(1)}: not UTF-8 text, and perhaps UTF-16; save the file as UTF-8")
        self.line += text.count("\n")
        return text


@contextmanager
def open_text(path: Path, name: str) -> Iterator[TextFile]:
    """Open a text file, which may be gzipped. Every kind of line end is read as a line feed."""
    opener: Any = gzip.open if path.name.lower().endswith(".gz") else open
    # Bad bytes are let through, because the decoder works ahead of the reader and could not name their line.
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        yield TextFile(file, name)

"""Rows of a JSON file: objects one after another, or one list of them.

Python's `json` makes every value, so a row is the same in any layout. Arrow would give all rows one schema by adding
nulls and changing types. Where rows are not one to a line, json-stream finds where each ends.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nemo_rl.data.readers.limits import check_object, check_size, too_deep
from nemo_rl.data.readers.text import TextFile, open_text
from nemo_rl.errors import UserError

_BLANK = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte-order mark each
_BLANK_OR_COMMA = re.compile(r"[\s\ufeff]*(,[\s\ufeff]*)?")
_DECODER = json.JSONDecoder()
_PARSER_ERRORS = (ValueError, OSError, RecursionError)
_PEEK_CHARACTERS = 2**16


def read_json(path: Path, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each row of a JSON or JSON Lines file with its location."""
    with open_text(path, name) as file:
        for value, location in _read_lines(file):
            check_object(value, location)
            yield value, location


def _read_lines(file: TextFile) -> Iterator[tuple[Any, str]]:
    """Read a row from each line, and from the first line that is not one whole row, stream the rest."""
    is_first = True
    while True:
        number = file.line
        bytes_before = file.bytes_read
        line = file.read_line(_PEEK_CHARACTERS)  # a list of all rows may be on one line
        if not line:
            return
        start = _skip(_BLANK, line)
        if start == len(line):
            continue
        if line[start] != "{":
            break
        if not line.endswith("\n"):
            line += file.read_line()
        if "}{" not in line:  # else the line may be many small rows
            check_size(file.bytes_read - bytes_before, file.location(number))
        try:
            value, end = _DECODER.raw_decode(line, start)
        except (ValueError, RecursionError):
            break
        if _skip(_BLANK, line, end) < len(line):
            break
        check_size(file.bytes_read - bytes_before, file.location(number))
        del line  # a long row is held once while it is used
        is_first = False
        yield value, file.location(number)
    del line
    file.go_to_line(number)
    yield from _read_stream(_RecordingStream(file), may_be_list=is_first)


def _read_stream(stream: "_RecordingStream", may_be_list: bool) -> Iterator[tuple[Any, str]]:
    """Read objects that are laid out in any way, or one list of them."""
    import json_stream

    try:
        for parsed in json_stream.load_many(stream):
            if may_be_list and _is_container(parsed) and not isinstance(parsed, Mapping):
                yield from _read_list(parsed, stream)
                return
            may_be_list = False
            text, line = stream.take_row(parsed)
            start = _skip(_BLANK, text)
            yield _decode(text, start, line, stream.file), stream.file.location(line + text.count("\n", 0, start))
    except _PARSER_ERRORS as error:
        raise _explain(error, stream, _BLANK) from error


def _read_list(rows: Any, stream: "_RecordingStream") -> Iterator[tuple[Any, str]]:
    """Yield the rows of a file that is one list, and refuse anything after its closing bracket."""
    file = stream.file
    stream.take_parsed(rows)  # the opening bracket
    try:
        for number, parsed in enumerate(rows, 1):
            text, line = stream.take_row(parsed)
            if number > 1 and not text.startswith(",", _skip(_BLANK, text)):
                raise _invalid(file, line, "a comma is missing after this row")
            row = _decode(text, _skip(_BLANK_OR_COMMA, text), line, file)
            del text
            yield row, f"{file.name}, row {number}"
    except _PARSER_ERRORS as error:
        # A comma after the last row loses nothing, and is common in files that were edited by hand.
        text = stream.pending()
        if stream.read_error or not text.startswith("]", _skip(_BLANK_OR_COMMA, text)):
            raise _explain(error, stream, _BLANK_OR_COMMA) from error
    rest = stream.pending().partition("]")[2]
    while _BLANK.fullmatch(rest):
        rest = file.read(_PEEK_CHARACTERS)
        if not rest:
            return
    raise _invalid(file, file.line - rest.count("\n", _skip(_BLANK, rest)), "there is more after the list")


class _RecordingStream:
    """The file as json-stream reads it. It keeps the text that it gave out, until that is taken as a row."""

    def __init__(self, file: TextFile) -> None:
        self.file = file
        self.line = file.line  # where the pending text starts
        self.read_error: BaseException | None = None
        self._pieces = [""]
        self._bytes_before = file.bytes_read

    def read(self, size: int) -> bytes:
        """Give out the next piece of the file, as one byte for each character, so that positions agree."""
        try:
            first = self._pieces[0]
            row_line = self.line + first.count("\n", 0, _skip(_BLANK_OR_COMMA, first))
            check_size(self.file.bytes_read - self._bytes_before, self.file.location(row_line))
            piece = self.file.read(size)
        except BaseException as error:
            self.read_error = error  # the parser keeps only an error's text
            raise
        self._pieces.append(piece)
        # json-stream refuses half of a surrogate pair, such as \ud83d, which Python reads. Its values are not used, and
        # no JSON keyword has a "d", so it is shown \u083d.
        return piece.replace("\ufeff", " ").encode("ascii", "replace").replace(b"d", b"0").replace(b"D", b"0")

    def seekable(self) -> bool:
        """Tell json-stream that it may read ahead. It would otherwise ask for one byte at a time."""
        return True

    def pending(self) -> str:
        """Return all that was given out after the last row."""
        return "".join(self._pieces)

    def take_row(self, parsed: Any) -> tuple[str, int]:
        """Have the parser pass over a row. Return the text since the last row, and the line on which that starts."""
        line = self.line
        if not _is_container(parsed):  # it will be refused as a row, so its end does not matter
            return self.pending(), line
        parsed.read_all()
        return self.take_parsed(parsed), line

    def take_parsed(self, container: Any) -> str:
        """Return the text that the parser has passed over, and keep what it has only read ahead."""
        text = self.pending()
        end = len(text) - len(container.tokenizer.remainder)
        self._pieces = [text[end:]]
        self._bytes_before = self.file.bytes_read
        self.line += text.count("\n", 0, end)
        return text[:end]


def _is_container(parsed: Any) -> bool:
    return isinstance(parsed, Mapping | Sequence) and not isinstance(parsed, str)


def _decode(text: str, start: int, first_line: int, file: TextFile) -> Any:
    """Return the value at `start` in a text that begins on `first_line` of the file."""
    line = first_line + text.count("\n", 0, start)
    try:
        return _DECODER.raw_decode(text, start)[0]
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        error_line = first_line + error.lineno - 1
        if error_line > line:
            reason += f", seen on line {error_line}"
        raise _invalid(file, line, reason) from error
    except RecursionError as error:
        raise too_deep(file.location(line)) from error
    except ValueError as error:  # Python's own limit on the digits of an integer
        raise UserError(f"{file.location(line)}: {error}") from error


def _explain(error: Exception, stream: _RecordingStream, gap: re.Pattern[str]) -> BaseException:
    """Turn json-stream's error, which has no line, into one that has. `gap` is what may come before a row."""
    if stream.read_error:
        return stream.read_error
    text = stream.pending()
    start = _skip(gap, text)
    line = stream.line + text.count("\n", 0, start)
    if isinstance(error, RecursionError):
        return too_deep(stream.file.location(line))
    _decode(text, start, stream.line, stream.file)  # raises with Python's own, more exact, description
    return _invalid(stream.file, line, str(error))


def _invalid(file: TextFile, line: int, reason: str) -> UserError:
    return UserError(
        f"{file.location(line)}: not valid JSON ({reason}). "
        "A file holds one object on each line, or one list of objects."
    )


def _skip(pattern: re.Pattern[str], text: str, start: int = 0) -> int:
    """Return the position after the pattern, which may match nothing."""
    match = pattern.match(text, start)
    assert match
    return match.end()

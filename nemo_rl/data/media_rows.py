"""A row's images and videos, and their places in its messages."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl.config.data import DataConfig
from nemo_rl.data.columns import find, is_blank
from nemo_rl.data.files import Row
from nemo_rl.data.media import Kind, markers_in
from nemo_rl.data.media_files import MediaReader
from nemo_rl.data.task import Message
from nemo_rl.errors import UserError

_KINDS: tuple[Kind, ...] = ("image", "video")


def media_columns(row: Row, config: DataConfig) -> dict[Kind, tuple[str, list[Any]]]:
    """The name and the entries of each that has any. With a named column too, a row may be text only."""
    found = {}
    for kind in _KINDS:
        key = getattr(config, f"{kind}_key")
        name, value = find(row, None, [key] if key else [f"{kind}s", kind])
        if isinstance(value, str) and value.lstrip().startswith('["'):  # as a table's cell holds several
            with suppress(ValueError):
                value = json.loads(value)
        if entries := [entry for entry in (value if isinstance(value, list) else [value]) if not is_blank(entry)]:
            found[kind] = name, entries
    return found


def with_markers(row: Row, config: DataConfig) -> Row:
    """Without its payloads, so that it stays small. A path begins in the working folder, or beside the row's file."""
    reader = MediaReader(config.media, row.location, (Path(), Path(row.location.rpartition(", ")[0]).parent))
    columns = media_columns(row, config)
    own = {name: [reader.marker(kind, entry) for entry in entries] for kind, (name, entries) in columns.items()}
    rest = {name: value for name, value in row.values.items() if name.strip().lower() not in map(str.lower, own)}
    return Row({name: reader.with_markers(value) for name, value in rest.items()} | own, row.location)


def placed(messages: list[Message], row: Row, config: DataConfig) -> list[Message]:
    """Each `<image>` and `<video>` takes the next of its kind. With none, they open the first user's message."""
    roles, columns = [message["role"] for message in messages], media_columns(row, config)
    if any(markers_in(message["content"]) for message in messages if message["role"] == "assistant"):
        raise UserError(f"{row.location}: an assistant's message cannot hold an image or a video")
    texts = {index: message["content"] for index, message in enumerate(messages) if roles[index] != "assistant"}
    for kind in reversed(_KINDS):
        markers, placeholder = columns.get(kind, ("", []))[1], f"<{kind}>"
        count = sum(text.count(placeholder) for text in texts.values())
        has_its_own = any(found[1] == kind for text in texts.values() for found in markers_in(text))
        if markers and not count and not has_its_own and "user" in roles:
            texts[roles.index("user")] = "".join(markers) + texts[roles.index("user")]
        elif count != len(markers):
            raise UserError(
                f"{row.location}: the messages have {count} {placeholder}, and the row has {len(markers)} {kind}(s). "
                f"data.{kind}_key can name their column among: {', '.join(row.values)}"
            )
        else:
            left = iter(markers)
            texts = {at: re.sub(placeholder, lambda _: next(left), text) for at, text in texts.items()}  # noqa: B023
    return [message | {"content": texts.get(index, message["content"])} for index, message in enumerate(messages)]

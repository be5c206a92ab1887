"""Finding a row's images and videos, and placing them in its messages."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl.config.data import DataConfig
from nemo_rl.data.columns import find, is_blank
from nemo_rl.data.files import RawRow
from nemo_rl.data.media import Kind, markers_in
from nemo_rl.data.media_files import MediaReader, has_media_parts
from nemo_rl.data.task import Message
from nemo_rl.errors import UserError

_KINDS: tuple[Kind, ...] = ("image", "video")


def media_columns(row: RawRow, config: DataConfig) -> dict[Kind, tuple[str, list[Any]]]:
    """Return the name and the entries of the row's image column and video column, where they have entries.

    A row may be text only, even if the config names such a column.
    """
    found = {}
    for kind in _KINDS:
        key = getattr(config, f"{kind}_key")
        name, value = find(row, None, [key] if key else [f"{kind}s", kind])
        if isinstance(value, str) and value.lstrip().startswith('["'):  # a CSV cell holds several as a JSON list
            with suppress(ValueError):
                value = json.loads(value)
        values = value if isinstance(value, list) else [value]
        entries = [entry for entry in values if not is_blank(entry)]
        if entries:
            found[kind] = (name, entries)
    return found


def has_media(row: RawRow, config: DataConfig) -> bool:
    """Return whether a row has an image or a video, in a column of its own or in a message."""
    return bool(media_columns(row, config)) or any(map(has_media_parts, row.values.values()))


def folder_of(row: RawRow) -> Path:
    """Return the folder of the row's file."""
    return Path(row.location.rpartition(", ")[0]).parent


def with_markers(row: RawRow, config: DataConfig) -> RawRow:
    """Return the row with a marker in place of each image and video, so that it stays small.

    A relative path is looked for in the working folder, and then beside the row's file.
    """
    reader = MediaReader(config.media, row.location, folders=(Path(), folder_of(row)))
    media = {}
    for kind, (name, entries) in media_columns(row, config).items():
        media[name] = [reader.marker(kind, entry) for entry in entries]
    media_names = {name.lower() for name in media}
    others = {
        name: reader.with_markers(value)
        for name, value in row.values.items()
        if name.strip().lower() not in media_names
    }
    return RawRow(others | media, row.location, written=row.values)


def place_markers(messages: list[Message], row: RawRow, config: DataConfig) -> list[Message]:
    """Return the messages with the row's markers in them.

    Each `<image>` and `<video>` takes the next marker of its kind. If there is no such placeholder, the markers go at
    the start of the first user message.
    """
    roles = [message["role"] for message in messages]
    columns = media_columns(row, config)
    if any(markers_in(message["content"]) for message in messages if message["role"] == "assistant"):
        raise UserError(f"{row.location}: an assistant's message cannot hold an image or a video")
    # The text of each message that may hold media, by its position in the chat.
    texts = {index: message["content"] for index, message in enumerate(messages) if roles[index] != "assistant"}
    for kind in reversed(_KINDS):  # each is put in front, so that images end up before videos
        markers = columns[kind][1] if kind in columns else []
        placeholder = f"<{kind}>"
        count = sum(text.count(placeholder) for text in texts.values())
        has_inline_media = any(match[1] == kind for text in texts.values() for match in markers_in(text))
        if markers and not count and not has_inline_media and "user" in roles:
            first_user = roles.index("user")
            texts[first_user] = "".join(markers) + texts[first_user]
        elif count != len(markers):
            raise UserError(
                f"{row.location}: the messages have {count} {placeholder}, and the row has {len(markers)} {kind}(s). "
                f"Set data.{kind}_key to their column. The row's columns are: {', '.join(row.values)}"
            )
        else:
            texts = _fill_placeholders(texts, placeholder, markers)
    return [message | {"content": texts.get(index, message["content"])} for index, message in enumerate(messages)]


def _fill_placeholders(texts: dict[int, str], placeholder: str, markers: list[str]) -> dict[int, str]:
    """Replace each placeholder in the texts with the next of the markers."""
    remaining = iter(markers)
    return {index: re.sub(placeholder, lambda _: next(remaining), text) for index, text in texts.items()}

"""How images and videos travel through the library.

In a message, an image or a video is a short marker in the text. In a sequence of tokens, its patches are tokens with
a negative id of its own. So any code that compares or shares tokens is exact for media too. The pixels (the
"payload") stay on the driver's disk under that id, and only the renderer, a backend and an engine look at them.
"""

import hashlib
import io
import os
import pickle
import re
import tempfile
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import IO, Any, Literal

import numpy as np

Kind = Literal["image", "video"]

MARKER = re.compile(r"⟪(image|video) (-\d+) [0-9a-f]{16}⟫")  # the kind, the token id and the digest
_THUMBNAIL_SIZE = (320, 320)


@dataclass(frozen=True)
class Media:
    """An image or a video. Two are equal if they have the same content."""

    kind: Kind
    frames: tuple[bytes, ...] = field(repr=False, compare=False)  # each is an image file, such as a PNG
    size: tuple[int, int]  # width and height
    fps: float = 0.0
    digest: str = ""

    @classmethod
    def of(cls, kind: Kind, frames: tuple[bytes, ...], size: tuple[int, int], fps: float = 0.0) -> "Media":
        """Return the media with these frames, and compute its digest."""
        digest = hashlib.blake2b(b"".join([f"{kind} {fps}".encode(), *frames]), digest_size=8).hexdigest()
        return cls(kind, frames, size, fps, digest)

    def pictures(self) -> list[Any]:
        """Return the frames as PIL images."""
        return list(map(open_picture, self.frames))

    @cached_property
    def thumbnail(self) -> bytes:
        """A JPEG of its middle frame."""
        picture = open_picture(self.frames[len(self.frames) // 2])
        file = io.BytesIO()
        picture.thumbnail(_THUMBNAIL_SIZE)
        picture.save(file, "JPEG")
        return file.getvalue()


def open_picture(file: bytes) -> Any:
    """Decode an image file into an upright RGB image of PIL's."""
    from PIL import Image

    return as_seen(Image.open(io.BytesIO(file)))


def as_seen(picture: Any) -> Any:
    """Return a PIL image as a viewer would show it: upright, in RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range; save it with 8 or 16 bits")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


class _Store:
    """The payloads of this process by token id, in a temporary file."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._entries: dict[int, tuple[str, int, int]] = {}  # the digest, the start and the size
        self._lock = threading.Lock()

    def add(self, media: Media) -> int:
        """Store the media unless it is there already, and return its token id."""
        token = -1 - int(media.digest, 16) % 2**30  # from the content, so that it is the same in the next run
        with self._lock:
            while token in self._entries and self._entries[token][0] != media.digest:
                token -= 1  # other media has this id
            if token not in self._entries:
                start = self._file.tell()
                size = self._file.write(pickle.dumps(media))
                self._entries[token] = (media.digest, start, size)
                self._file.flush()
        return token

    def __contains__(self, token: int) -> bool:
        return token in self._entries

    def __getitem__(self, token: int) -> Media:
        _, start, size = self._entries[token]
        return pickle.loads(os.pread(self._file.fileno(), size, start))


_store = cache(_Store)  # the one store, made on first use


def marker(media: Media) -> str:
    """Store the media, and return the marker that stands for it in a text."""
    return f"⟪{media.kind} {_store().add(media)} {media.digest}⟫"


def markers_in(text: str) -> list[re.Match[str]]:
    """Return the matches of `MARKER` in a text, but for those that stand for no stored media."""
    if "⟪" not in text:
        return []
    return [match for match in MARKER.finditer(text) if int(match[2]) in _store()]


def without_markers(text: str) -> str:
    """Replace each marker with `<image>` or `<video>`."""
    return MARKER.sub(r"<\1>", text) if "⟪" in text else text


@lru_cache(maxsize=64)  # a group's requests then share one object, which is sent to an engine once
def payload(token: int) -> Media:
    """Return the media that a negative token id stands for."""
    return _store()[token]


def payloads(tokens: Iterable[int]) -> dict[int, Media]:
    """Return the media among these tokens by token id, in order of appearance."""
    return {token: payload(token) for token in dict.fromkeys(token for token in tokens if token < 0)}


def loses_media(whole: Sequence[int], kept: Sequence[int]) -> bool:
    """Return whether truncating `whole` to `kept` removes a patch, or a token that opens or closes a run of patches."""

    def patches(tokens: Sequence[int]) -> list[list[int]]:
        return [list(tokens[max(0, index - 2) : index + 2]) for index, token in enumerate(tokens) if token < 0]

    return patches(whole) != patches(kept)

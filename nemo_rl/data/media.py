"""Images and videos, as all but the renderer, a backend and an engine see them.

In a message, each is a short marker in the text. In a sequence, its patches are tokens with a negative id of its own.
Whatever compares or shares tokens is thus exact for media too. The payloads wait on the driver's disk, by that id.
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

MARKER = re.compile(r"⟪(image|video) (-\d+) [0-9a-f]{16}⟫")
_THUMBNAIL = (320, 320)


@dataclass(frozen=True)
class Media:
    kind: Kind
    frames: tuple[bytes, ...] = field(repr=False, compare=False)  # each is a picture's file
    size: tuple[int, int]
    fps: float = 0.0
    digest: str = ""

    @classmethod
    def of(cls, kind: Kind, frames: tuple[bytes, ...], size: tuple[int, int], fps: float = 0.0) -> "Media":
        digest = hashlib.blake2b(b"".join([f"{kind} {fps}".encode(), *frames]), digest_size=8).hexdigest()
        return cls(kind, frames, size, fps, digest)

    def pictures(self) -> list[Any]:
        return list(map(open_picture, self.frames))

    @cached_property
    def thumbnail(self) -> bytes:
        """A JPEG of its middle frame."""
        picture, file = open_picture(self.frames[len(self.frames) // 2]), io.BytesIO()
        picture.thumbnail(_THUMBNAIL)
        picture.save(file, "JPEG")
        return file.getvalue()


def open_picture(file: bytes) -> Any:
    from PIL import Image

    return as_seen(Image.open(io.BytesIO(file)))


def as_seen(picture: Any) -> Any:
    """Upright and in RGB, as a viewer would show it on white."""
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
    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._places: dict[int, tuple[str, int, int]] = {}  # the digest, the start and the size
        self._lock = threading.Lock()

    def add(self, media: Media) -> int:
        token = -1 - int(media.digest, 16) % 2**30  # so that it is the same in the next run
        with self._lock:
            while token in self._places and self._places[token][0] != media.digest:
                token -= 1
            if token not in self._places:
                self._places[token] = media.digest, self._file.tell(), self._file.write(pickle.dumps(media))
                self._file.flush()
        return token

    def __contains__(self, token: int) -> bool:
        return token in self._places

    def __getitem__(self, token: int) -> Media:
        _, start, size = self._places[token]
        return pickle.loads(os.pread(self._file.fileno(), size, start))


_store = cache(_Store)


def marker(media: Media) -> str:
    return f"⟪{media.kind} {_store().add(media)} {media.digest}⟫"


def markers_in(text: str) -> list[re.Match[str]]:
    """A text that only looks like one is text."""
    return [found for found in MARKER.finditer(text) if int(found[2]) in _store()] if "⟪" in text else []


def without_markers(text: str) -> str:
    return MARKER.sub(r"<\1>", text) if "⟪" in text else text


@lru_cache(maxsize=64)  # a group's requests then share one, which is sent once
def payload(token: int) -> Media:
    return _store()[token]


def payloads(tokens: Iterable[int]) -> dict[int, Media]:
    """Of the media among these tokens, in their order."""
    return {token: payload(token) for token in dict.fromkeys(token for token in tokens if token < 0)}


def loses_media(whole: Sequence[int], kept: Sequence[int]) -> bool:
    """Whether a cut takes a patch, or one of the tokens that open and close a run of them."""

    def patches(tokens: Sequence[int]) -> list[list[int]]:
        return [list(tokens[max(0, index - 2) : index + 2]) for index, token in enumerate(tokens) if token < 0]

    return patches(whole) != patches(kept)

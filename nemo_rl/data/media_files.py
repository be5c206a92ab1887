"""Reading and checking an image or a video, in any of the forms in which rows and tools give one."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.config.data import MediaConfig
from nemo_rl.data.media import Kind, Media, as_seen, marker, markers_in, open_picture
from nemo_rl.errors import UserError
from nemo_rl.remote import is_url

MAX_FILE_BYTES = 1 << 30
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # for some others Pillow runs a program
# The keys under which a dict may hold the media itself.
_SOURCE_KEYS = ("bytes", "image", "video", "image_url", "video_url", "url", "path")
# The types of OpenAI's content parts that are media.
_PART_KINDS: dict[str, Kind] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
}


def is_picture(value: Any) -> bool:
    """Return whether a value is a PIL image, without importing Pillow, which is optional."""
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def parts_as_text(value: Any, text_of: Callable[[Kind, Any], str] = lambda kind, _: f"<{kind}>") -> Any:
    """Return messages in which each content part that is an image or a video has become a text part.

    `text_of` gives that text from the kind and the part. By default it is `<image>` or `<video>`.
    """

    def as_text(part: Any) -> Any:
        kind = _PART_KINDS.get(str(part.get("type"))) if isinstance(part, dict) else None
        if kind is None:
            return part
        has_a_source = any(part.get(name) is not None for name in _SOURCE_KEYS)
        return {"type": "text", "text": text_of(kind, part) if has_a_source else f"<{kind}>"}

    if isinstance(value, list):
        return [parts_as_text(item, text_of) for item in value]
    if isinstance(value, dict) and isinstance(value.get("content"), list):
        return value | {"content": list(map(as_text, value["content"]))}
    return value


def has_media_parts(value: Any) -> bool:
    """Return whether a value is a message or a list of messages with a content part that is an image or a video."""
    if isinstance(value, list):
        return any(map(has_media_parts, value))
    if not (isinstance(value, dict) and isinstance(value.get("content"), list)):
        return False
    return any(isinstance(part, dict) and str(part.get("type")) in _PART_KINDS for part in value["content"])


@dataclass(frozen=True)
class MediaReader:
    """Reads images and videos, checks them, and gives the markers that stand for them in a text.

    Attributes:
        options: The config's `data.media` section.
        where: The row or the tool that gave the media, for error messages.
        folders: The folders in which a relative path is looked for. With none, no file is read.
    """

    options: MediaConfig
    where: str
    folders: tuple[Path, ...] = (Path(),)

    def marker(self, kind: Kind, source: Any) -> str:
        """Return the marker of media that is given as a path, a URL, bytes, a PIL image or a dict that holds one."""
        if isinstance(source, str) and markers_in(source):
            return source
        return marker(self._image(source) if kind == "image" else self._video(source))

    def with_markers(self, messages: Any) -> Any:
        """Return messages in which each image or video part has become a marker."""
        return parts_as_text(messages, self.marker)

    def _image(self, source: Any) -> Media:
        from PIL import Image

        source = _unwrapped(source)
        if is_picture(source):
            self._check_size(*source.size)
        # Pillow warns of large images, and their size is checked here.
        with self._decoding("image", source), warnings.catch_warnings(action="ignore"):
            file = _png(source) if is_picture(source) else self._bytes(source)
            self._check_size(*Image.open(io.BytesIO(file), formats=_FORMATS).size)
            return Media.of("image", (file,), open_picture(file).size)

    def _video(self, given: Any) -> Media:
        """Read a video from a file, or from a list of its frames."""
        source = _unwrapped(given)
        if not isinstance(source, list):
            return self._video_from_file(source)
        frames = list(map(self._image, source))
        if len({frame.size for frame in frames}) != 1:
            raise UserError(f"{self.where}: a video needs at least one frame, and all its frames must have one size")
        self._check_size(*frames[0].size, len(frames))
        fps = self.options.video_fps
        if isinstance(given, dict) and given.get("fps"):
            fps = given["fps"]
        if not (isinstance(fps, int | float) and 0 < fps < math.inf):
            raise UserError(f"{self.where}: a video's fps must be a number above 0, not {fps!r:.40}")
        return Media.of("video", tuple(frame.frames[0] for frame in frames), frames[0].size, float(fps))

    def _video_from_file(self, source: Any) -> Media:
        """Decode a video file, and take frames from it at even intervals."""
        import av

        file = self._bytes(source)
        # No protocol is allowed, or a playlist would have FFmpeg open other files and addresses.
        with (
            self._decoding("video", source),
            av.open(io.BytesIO(file), options={"protocol_whitelist": "none"}) as video,
        ):
            if video.format.name.endswith("_pipe"):
                raise ValueError("it is a still image; a video's frames go in a list of their own, as [[a, b]]")
            stream: Any = video.streams.video[0]
            total = sum(1 for packet in video.demux(stream) if packet.size)
            seconds = total / float(stream.average_rate or stream.guessed_rate)
            even_count = max(2, 2 * round(seconds * self.options.video_fps / 2))
            count = min(total, self.options.video_max_frames, even_count)
            self._check_size(stream.codec_context.width, stream.codec_context.height, count)
            chosen = {round(index * (total - 1) / max(1, count - 1)) for index in range(count)}
            video.seek(0)
            sampled = (frame for index, frame in enumerate(video.decode(stream)) if index in chosen)
            frames = [_png(frame.to_image().rotate(frame.rotation, expand=True)) for frame in sampled]
            return Media.of("video", tuple(frames), open_picture(frames[0]).size, len(frames) / seconds)

    def _bytes(self, source: Any) -> bytes:
        """Return the contents of the file that a source is or names."""
        if isinstance(source, bytes):
            return source
        if not isinstance(source, str | Path):
            raise UserError(f"{self.where}: an image or a video is a path, bytes or a picture, not {source!r:.60}")
        name = str(source).removeprefix("file://")
        try:
            if name.startswith("data:"):
                return base64.b64decode(name.partition(",")[2])
            with self._open(name) as file:
                content = file.read(MAX_FILE_BYTES + 1)
        except UserError:
            raise
        except Exception as error:  # fsspec's file systems share no base class
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise UserError(f"{self.where}: cannot read {_display_name(name)}: {reason}") from None
        if len(content) > MAX_FILE_BYTES:
            raise UserError(f"{self.where}: {_display_name(name)} is over {MAX_FILE_BYTES >> 30} GiB")
        return content

    def _open(self, name: str) -> Any:
        if is_url(name):
            import fsspec

            if not self.options.fetch_urls:
                raise UserError(
                    f"{self.where}: {_display_name(name)} is an address, which only data.media.fetch_urls fetches"
                )
            return fsspec.open(name, expand=False)
        if not self.folders:
            raise UserError(f"{self.where}: send an image or a video as a `data:` URL")
        paths = [folder / Path(name).expanduser() for folder in self.folders]
        return next((path for path in paths if path.is_file()), paths[0]).open("rb")

    def _check_size(self, width: int, height: int, frames: int = 1) -> None:
        if width * height * frames > self.options.max_pixels:
            size = f"{width} x {height} pixels"
            if frames > 1:
                size = f"{frames} frames of {size}"
            raise UserError(f"{self.where}: {size} are more than data.media.max_pixels ({self.options.max_pixels})")

    @contextmanager
    def _decoding(self, kind: str, source: Any) -> Iterator[None]:
        """Turn a decoder's error in the block into a `UserError` that names the source."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each decoder has errors of its own
            name = _display_name(str(source)) if isinstance(source, str | Path) else f"its {kind}"
            reason = "its format is unknown" if "identify" in str(error) else error
            raise UserError(f"{self.where}: {name} is broken, or is not a valid {kind}: {reason}") from None


def _unwrapped(source: Any) -> Any:
    """Return the media inside dicts such as `{"image_url": {"url": ...}}`."""
    while isinstance(source, dict):
        key = next((key for key in _SOURCE_KEYS if source.get(key) is not None), None)
        if key is None:
            break
        source = source[key]
    return source


def _png(picture: Any) -> bytes:
    file = io.BytesIO()
    as_seen(picture).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _display_name(name: str) -> str:
    """Return a path or a URL for a message, without a URL's password or query, which may be secret."""
    scheme, _, rest = name.rpartition("://")
    if not scheme:
        return name[:200]
    address = rest.partition("?")[0].rpartition("@")[2]
    return f"{scheme}://{address[:200]}"

"""A vision-language model's processor: what tokens and tensors an image or a video becomes."""

import re
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.data.media import MARKER, Media, markers_in, payload
from nemo_rl.data.task import Message
from nemo_rl.errors import UserError


class _Layout(NamedTuple):
    """What the processor puts in the place of one image or video.

    Text at either end is kept as text, because it is tokenised together with its neighbours. For example, Gemma 3's two
    newlines before an image and the template's one make a single token.
    """

    before: str
    tokens: list[int]  # from the first special token to the last
    after: str
    grids: dict[str, Any]


class Processor:
    """Wraps a transformers processor, and connects it with our markers (see `media.py`).

    Attributes:
        own: The transformers processor.
        placeholders: For each kind of media that the model takes, the text that its template writes for one.
        placeholder_tokens: For each of those kinds, the token id of that text.
        patches: For each of those kinds, the model's token id of a patch.
        inputs: Returns the tensors that the model takes for an image or a video.
    """

    def __init__(self, own: Any) -> None:
        self.own = own
        kinds = ["image", "video"] if hasattr(own, "video_processor") else ["image"]
        self.placeholders: dict[str, str] = {kind: str(getattr(own, f"{kind}_token")) for kind in kinds}
        self.placeholder_tokens: dict[str, int] = {
            kind: own.tokenizer.convert_tokens_to_ids(placeholder) for kind, placeholder in self.placeholders.items()
        }
        # Gemma 3's template writes the token that opens an image, and only its tokenizer names that of a patch.
        self.patches: dict[str, int] = {
            kind: getattr(own.tokenizer, f"{kind}_token_id", None) or token
            for kind, token in self.placeholder_tokens.items()
        }
        self._layouts: dict[tuple[Any, ...], _Layout] = {}
        self.inputs = lru_cache(maxsize=8)(self._inputs)

    def tokens(self, token: int, media: Media) -> list[int]:
        """Return the tokens that replace the media's placeholder, with the id `token` for each patch."""
        model_tokens = self._layout(media).tokens
        patch = self.patches[media.kind]
        return [token if model_token == patch else model_token for model_token in model_tokens]

    def placeholder_text(self, kind: str) -> str:
        """Return all of the text that the processor replaces with an image's or a video's tokens."""
        if kind == "video" and self._around_video:
            return self._around_video.format(self.placeholders[kind])
        return self.placeholders[kind]

    def grids(self, media: Media) -> dict[str, Any]:
        """Return the tensors that say how the media's patches lie in time and space, such as `image_grid_thw`."""
        return self._layout(media).grids

    def as_parts(self, message: Message) -> Message:
        """Return a message with its content as a list of parts, as chat templates take it.

        Each marker stays in the text after its part, so that `with_markers` can tell which media the part was.
        """
        text = message["content"]
        parts: list[dict[str, str]] = []
        start = 0
        for match in markers_in(text):
            kind = match[1]
            if kind not in self.placeholders:
                raise UserError(f"this model takes no {kind}")
            self._layout(payload(int(match[2])))  # if the processor refuses it, that happens while the row is known
            if match.start() > start:
                parts.append(_text_part(text[start : match.start()]))
            parts.append({"type": kind})
            start = match.start()
        parts.append(_text_part(text[start:]))
        return message | {"content": parts}

    def with_markers(self, rendered: str) -> str:
        """Move each marker to the placeholder that the template has written before it."""
        pieces: list[str] = []
        start = 0
        for match in markers_in(rendered):
            before, placeholder, after = rendered[start : match.start()].rpartition(self.placeholders[match[1]])
            if not placeholder:
                raise UserError(f"policy.chat_template: the template writes nothing for this {match[1]}")
            pieces += [before, match[0], after]
            start = match.end()
        return "".join([*pieces, rendered[start:]])

    def plain(self, text: str) -> str:
        """Return a text for the tokenizer, with the model's placeholder in place of each marker."""
        for match in markers_in(text):
            layout = self._layout(payload(int(match[2])))
            written = layout.before + self.placeholders[match[1]] + layout.after
            if match[1] == "video" and self._around_video:
                text = text.replace(self._around_video.format(match[0]), written)
            text = text.replace(match[0], written)
        return text

    def expanded(self, text: str, tokens: list[int]) -> list[int]:
        """Expand the placeholder token of each marker into its media's tokens. `tokens` are those of `plain(text)`.

        A placeholder that the policy wrote itself has no marker, and stays one token.
        """
        markers = {match.start(): int(match[2]) for match in markers_in(text)}
        if not markers:
            return tokens
        # For each placeholder token in turn, the id of its media, or None if it has none.
        pattern = "|".join([MARKER.pattern, *map(re.escape, self.placeholders.values())])
        media_ids = (
            markers.get(match.start())
            for match in re.finditer(pattern, text)
            if not match[1] or match.start() in markers
        )
        expanded = []
        for token in tokens:
            media_id = next(media_ids) if token in self.placeholder_tokens.values() else None
            if media_id is None:
                expanded.append(token)
            else:
                expanded += self.tokens(media_id, payload(media_id))
        return expanded

    def save(self, folder: Any, tokenizer: Any) -> None:
        """Save the processor's files, with this tokenizer and its chat template."""
        self.own.tokenizer = tokenizer
        self.own.chat_template = tokenizer.chat_template
        self.own.save_pretrained(folder)

    def _layout(self, media: Media) -> _Layout:
        """Return the media's token ids and grids. They depend only on its size, so they are cached by that."""
        key = (media.kind, media.size, len(media.frames), media.fps)
        if key not in self._layouts:
            inputs = self.inputs(media)
            tokens = inputs["input_ids"][0].tolist()
            tokenizer = self.own.tokenizer
            special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
            special.add(self.patches[media.kind])
            places = [place for place, token in enumerate(tokens) if token in special]
            start = places[0]
            stop = places[-1] + 1
            self._layouts[key] = _Layout(
                before=tokenizer.decode(tokens[:start], clean_up_tokenization_spaces=False),
                tokens=tokens[start:stop],
                after=tokenizer.decode(tokens[stop:], clean_up_tokenization_spaces=False),
                grids={name: inputs[name] for name in inputs if "grid" in name},
            )
        return self._layouts[key]

    @cached_property
    def _around_video(self) -> str | None:
        """The template's tokens around a video as a format string, if the processor replaces them too.

        Qwen3-VL's does, because it puts such tokens around each frame.
        """
        if not hasattr(self.own, "vision_start_token"):
            return None
        return self.own.vision_start_token + "{}" + self.own.vision_end_token

    def _inputs(self, media: Media) -> Any:
        given: dict[str, Any]
        if media.kind == "video":
            frames, metadata = frames_of(media)
            given = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}
        else:
            # Gemma 3's processor would overrule these settings of its image processor with its own defaults.
            settings = vars(self.own.image_processor)
            given = {name: value for name, value in settings.items() if "pan_and_scan" in name and value is not None}
            given["images"] = media.pictures()
        try:
            return self.own(
                text=[self.placeholders[media.kind]], add_special_tokens=False, return_tensors="pt", **given
            )
        except Exception as error:  # its checks share no base class
            raise UserError(
                f"the model's processor refuses this {media.kind}, or policy.processor_kwargs: {error}"
            ) from error


def _text_part(text: str) -> dict[str, str]:
    """Return a text as a content part. A marker at its start goes behind any white space, which a template may trim."""
    if match := MARKER.match(text):
        rest = text[match.end() :]
        words = rest.lstrip()
        text = rest.removesuffix(words) + match[0] + words
    return {"type": "text", "text": text}


@lru_cache(maxsize=8)
def frames_of(video: Media) -> tuple[np.ndarray, dict[str, Any]]:
    """Return a video's frames as one array, and the metadata that transformers and vLLM need with them."""
    count = len(video.frames)
    metadata = {
        "fps": video.fps,
        "total_num_frames": count,
        "duration": count / video.fps,
        "frames_indices": list(range(count)),
    }
    return np.stack(video.pictures()), metadata

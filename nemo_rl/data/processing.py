"""A vision-language model's processor: what tokens and tensors an image or a video becomes."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from nemo_rl.data.media import MARKER, Media, markers_in, payload
from nemo_rl.data.task import Message
from nemo_rl.errors import UserError


class Processor:
    def __init__(self, own: Any) -> None:
        """`own` is transformers'."""
        self.own = own
        kinds = ["image", "video"] if hasattr(own, "video_processor") else ["image"]
        self.placeholders: dict[str, str] = {kind: str(getattr(own, f"{kind}_token")) for kind in kinds}
        self.patches: dict[str, int] = {k: own.tokenizer.convert_tokens_to_ids(t) for k, t in self.placeholders.items()}
        self._outlines: dict[tuple[Any, ...], dict[str, Any]] = {}
        self.inputs = lru_cache(maxsize=8)(self._inputs)

    def tokens(self, token: int, media: Media) -> list[int]:
        """All that takes the place of its placeholder, with `token` for each patch."""
        tokens = self._outline(media)["input_ids"][0].tolist()
        return [token if own == self.patches[media.kind] else own for own in tokens]

    def grids(self, media: Media) -> dict[str, Any]:
        """How its patches lie in time and space."""
        return {name: own for name, own in self._outline(media).items() if name != "input_ids"}

    def as_parts(self, message: Message) -> Message:
        """As templates take it. Each marker follows its part, to say which that was."""
        text, parts, start = message["content"], list[dict[str, str]](), 0
        for found in markers_in(text):
            if found[1] not in self.placeholders:
                raise UserError(f"this model takes no {found[1]}")
            self._outline(payload(int(found[2])))  # so that a refusal comes where the row is known
            parts += [{"type": "text", "text": text[start : found.start()]}] * (found.start() > start)
            parts.append({"type": found[1]})
            start = found.start()
        return message | {"content": [*parts, {"type": "text", "text": text[start:]}]}

    def with_markers(self, rendered: str) -> str:
        """Move each marker to the placeholder that the template has written before it."""
        pieces, start = list[str](), 0
        for found in markers_in(rendered):
            before, placeholder, after = rendered[start : found.start()].rpartition(self.placeholders[found[1]])
            if not placeholder:
                raise UserError(f"policy.chat_template: the template writes nothing for this {found[1]}")
            pieces, start = [*pieces, before, found[0], after], found.end()
        return "".join([*pieces, rendered[start:]])

    def plain(self, text: str) -> str:
        """For the tokenizer."""
        for found in markers_in(text):
            text = text.replace(found[0], self.placeholders[found[1]])
        return text

    def expanded(self, text: str, tokens: list[int]) -> list[int]:
        """`tokens` are those of the plain text. A placeholder that the policy has written stays one token."""
        if not (markers := {found.start(): int(found[2]) for found in markers_in(text)}):
            return tokens
        pattern = "|".join([MARKER.pattern, *map(re.escape, self.placeholders.values())])
        owners = (
            markers.get(found.start())
            for found in re.finditer(pattern, text)
            if not found[1] or found.start() in markers
        )
        pieces = (
            self.tokens(owner, payload(owner)) if t in self.patches.values() and (owner := next(owners)) else [t]
            for t in tokens
        )
        return [token for piece in pieces for token in piece]

    def save(self, folder: Any, tokenizer: Any) -> None:
        self.own.tokenizer, self.own.chat_template = tokenizer, tokenizer.chat_template
        self.own.save_pretrained(folder)

    def _outline(self, media: Media) -> dict[str, Any]:
        """What depends on its size alone."""
        if (key := (media.kind, media.size, len(media.frames), media.fps)) not in self._outlines:
            inputs = self.inputs(media)
            self._outlines[key] = {name: inputs[name] for name in inputs if name == "input_ids" or "grid" in name}
        return self._outlines[key]

    def _inputs(self, media: Media) -> Any:
        given = (
            {"videos": [frames_of(media)[0]], "video_metadata": [frames_of(media)[1]], "do_sample_frames": False}
            if media.kind == "video"
            else {"images": media.pictures()}
        )
        try:
            return self.own(
                text=[self.placeholders[media.kind]], add_special_tokens=False, return_tensors="pt", **given
            )
        except Exception as error:  # its checks share no base class
            raise UserError(
                f"the model's processor refuses this {media.kind}, or policy.processor_kwargs: {error}"
            ) from error


@lru_cache(maxsize=8)
def frames_of(video: Media) -> tuple[np.ndarray, dict[str, Any]]:
    """With what transformers and vLLM ask to know of them."""
    count = len(video.frames)
    facts = {"fps": video.fps, "total_num_frames": count, "duration": count / video.fps}
    return np.stack(video.pictures()), facts | {"frames_indices": list(range(count))}

"""Passing prompts with images or videos to vLLM."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_rl.data.media import Media
from nemo_rl.data.processing import Processor, frames_of
from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Request
from nemo_rl.models.vision import KINDS, positions_of


class _Occurrence(NamedTuple):
    media: Media
    patches: list[int]  # their places in the prompt


def engine_input(request: Request, processor: Processor, renderer: Any) -> Any:
    """Convert a request into vLLM's input.

    vLLM insists on expanding each placeholder itself, and would add the text around an image a second time. So it is
    given the placeholders alone, and what it makes of each is then moved to its place among the request's tokens.
    """
    media = request.media
    tokens = [processor.patches[media[token].kind] if token < 0 else token for token in request.tokens]
    occurrences = _occurrences(request, processor)
    placeholders = "".join(processor.placeholder_text(each.media.kind) for each in occurrences)
    by_kind: dict[str, list[_Occurrence]] = {}
    for each in occurrences:
        by_kind.setdefault(each.media.kind, []).append(each)
    prompt = {
        "prompt_token_ids": processor.own.tokenizer.encode(placeholders, add_special_tokens=False) or tokens,
        "multi_modal_data": {kind: [_decoded(each.media) for each in own] for kind, own in by_kind.items()},
        "multi_modal_uuids": {kind: [each.media.digest for each in own] for kind, own in by_kind.items()},
    }
    (rendered,) = renderer.render_cmpl([prompt])
    expanded = list(rendered["prompt_token_ids"])
    for kind, own in by_kind.items():
        moved = []
        for each, span in zip(own, rendered["mm_placeholders"][kind], strict=True):
            theirs = expanded[span.offset : span.offset + span.length]
            patches = [place for place, token in enumerate(theirs) if token == processor.patches[kind]]
            offset = each.patches[0] - patches[0]
            if [offset + place for place in patches] != each.patches:
                raise RunError("vLLM gives an image or a video other tokens than the model's processor does")
            moved.append(replace(span, offset=offset))
        rendered["mm_placeholders"][kind] = moved
    return rendered | {"prompt_token_ids": tokens}


def _occurrences(request: Request, processor: Processor) -> list[_Occurrence]:
    """Return the images and videos of a prompt in their order. One may be there several times."""
    places = [place for place, token in enumerate(request.tokens) if token < 0]
    occurrences = []
    start = 0
    while start < len(places):
        token = request.tokens[places[start]]
        media = request.media[token]
        stop = start + processor.tokens(token, media).count(token)
        occurrences.append(_Occurrence(media, places[start:stop]))
        start = stop
    return occurrences


def use_transformers_positions(hf_model: Any, model: Any) -> None:
    """Make vLLM's model use transformers' M-RoPE positions, as the trainer does. Its own differ after a long video."""
    if hasattr(hf_model.base_model, "get_rope_index"):
        model.get_mrope_input_positions = partial(_positions, hf_model)


def keep_windows_within_images(model: Any) -> None:
    """Make vLLM's model treat an image that is longer than its sliding window as transformers does.

    A patch then sees all later patches of its image, and the earlier ones that are in the window. Without this flag,
    which only Gemma 4 sets itself, vLLM attends causally within such an image.
    """
    model.mm_prefix_clamp_sliding_window = True
    for layer in model.modules():
        if hasattr(layer, "mm_prefix_clamp_sliding_window") and getattr(layer, "sliding_window", None):
            layer.mm_prefix_clamp_sliding_window = True


def _positions(hf_model: Any, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
    """Return the prompt's positions, and the offset between a response token's index and its position."""
    kinds = torch.zeros(len(input_tokens), dtype=torch.long)
    grids: list[dict[str, Any]] = []
    for feature in sorted(mm_features, key=lambda feature: feature.mm_position.offset):
        for first, last in feature.mm_position.extract_embeds_range():  # text may come between a video's frames
            kinds[first : last + 1] = KINDS[feature.modality]
        grids.append({name: item.data[None] for name, item in feature.data.items() if "grid" in name})
    positions = positions_of(hf_model, kinds, grids)
    return positions, int(positions[0, -1]) + 1 - len(input_tokens)


@lru_cache(maxsize=8)
def _decoded(media: Media) -> Any:
    if media.kind == "image":
        return media.pictures()[0]
    frames, facts = frames_of(media)
    return frames, facts | {"do_sample_frames": False, "video_backend": "pyav"}

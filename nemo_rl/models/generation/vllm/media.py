"""Passing prompts with images or videos to vLLM."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from nemo_rl.data.media import Media
from nemo_rl.data.processing import Processor, frames_of
from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Request
from nemo_rl.models.vision import KINDS, positions_of


def engine_input(request: Request, processor: Processor, renderer: Any) -> Any:
    """Convert a request into vLLM's input, which has one placeholder token for each image or video.

    vLLM expands the placeholders itself, so check that it arrives at the tokens that the trainer will see.
    """
    tokens = list(request.tokens)
    media = request.media
    expected = [processor.patches[media[token].kind] if token < 0 else token for token in tokens]
    items: dict[str, list[Media]] = {}
    while (first := _first_media_token(tokens)) is not None:
        item = media[tokens[first]]
        expansion = processor.tokens(tokens[first], item)
        start = first - expansion.index(tokens[first])
        tokens[start : start + len(expansion)] = [processor.patches[item.kind]]
        items.setdefault(item.kind, []).append(item)
    prompt = {
        "prompt_token_ids": tokens,
        "multi_modal_data": {kind: list(map(_decoded, own)) for kind, own in items.items()},
        "multi_modal_uuids": {kind: [each.digest for each in own] for kind, own in items.items()},
    }
    (rendered,) = renderer.render_cmpl([prompt])
    if list(rendered["prompt_token_ids"]) != expected:
        raise RunError("vLLM gives an image or a video other tokens than the model's processor does")
    return rendered


def _first_media_token(tokens: list[int]) -> int | None:
    return next((index for index, token in enumerate(tokens) if token < 0), None)


def use_transformers_positions(hf_model: Any, model: Any) -> None:
    """Make vLLM's model use transformers' M-RoPE positions, as the trainer does. Its own differ after a long video."""
    if hasattr(hf_model.base_model, "get_rope_index"):
        model.get_mrope_input_positions = partial(_positions, hf_model)


def _positions(hf_model: Any, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
    """Return the prompt's positions, and the offset between a response token's index and its position."""
    kinds = torch.zeros(len(input_tokens), dtype=torch.long)
    grids: list[dict[str, Any]] = []
    for feature in sorted(mm_features, key=lambda feature: feature.mm_position.offset):
        kinds[feature.mm_position.offset :][: feature.mm_position.length] = KINDS[feature.modality]
        grids.append({name: item.data[None] for name, item in feature.data.items() if "grid" in name})
    positions = positions_of(hf_model, kinds, grids)
    return positions, int(positions[0, -1]) + 1 - len(input_tokens)


@lru_cache(maxsize=8)
def _decoded(media: Media) -> Any:
    if media.kind == "image":
        return media.pictures()[0]
    frames, facts = frames_of(media)
    return frames, facts | {"do_sample_frames": False, "video_backend": "pyav"}

"""A prompt with images or videos, as vLLM takes it: with a placeholder for each, which it expands itself."""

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
    tokens, media = list(request.tokens), request.media
    expected = [processor.patches[media[token].kind] if token < 0 else token for token in tokens]
    items: dict[str, list[Media]] = {}
    while (first := next((index for index, token in enumerate(tokens) if token < 0), None)) is not None:
        own = media[tokens[first]]
        expansion = processor.tokens(tokens[first], own)
        start = first - expansion.index(tokens[first])
        tokens[start : start + len(expansion)] = [processor.patches[own.kind]]
        items.setdefault(own.kind, []).append(own)
    prompt = {
        "prompt_token_ids": tokens,
        "multi_modal_data": {kind: list(map(_decoded, own)) for kind, own in items.items()},
        "multi_modal_uuids": {kind: [each.digest for each in own] for kind, own in items.items()},
    }
    (rendered,) = renderer.render_cmpl([prompt])
    if list(rendered["prompt_token_ids"]) != expected:
        raise RunError("vLLM gives an image or a video other tokens than the model's processor does")
    return rendered


def follow_positions(plain: Any, model: Any) -> None:
    """Give vLLM's model the positions of transformers', which the trainer has. Its own differ behind a long video."""
    if hasattr(plain.base_model, "get_rope_index"):
        model.get_mrope_input_positions = partial(_positions, plain)


def _positions(plain: Any, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
    """With how far those of the response are from its indices."""
    kinds, grids = torch.zeros(len(input_tokens), dtype=torch.long), list[dict[str, Any]]()
    for feature in sorted(mm_features, key=lambda feature: feature.mm_position.offset):
        kinds[feature.mm_position.offset :][: feature.mm_position.length] = KINDS[feature.modality]
        grids.append({name: item.data[None] for name, item in feature.data.items() if "grid" in name})
    positions = positions_of(plain, kinds, grids)
    return positions, int(positions[0, -1]) + 1 - len(input_tokens)


@lru_cache(maxsize=8)
def _decoded(media: Media) -> Any:
    if media.kind == "image":
        return media.pictures()[0]
    frames, facts = frames_of(media)
    return frames, facts | {"do_sample_frames": False, "video_backend": "pyav"}

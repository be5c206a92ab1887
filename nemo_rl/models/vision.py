"""The input embeddings and positions of a vision-language model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.data.media import Media
from nemo_rl.data.processing import Processor
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import text_model
from nemo_rl.upload import upload

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "second_per_grid_ts")
KINDS = {"image": 1, "video": 2}  # as transformers numbers them


def positions_of(model: Any, kinds: Tensor, grids: Sequence[Mapping[str, Any]]) -> Tensor:
    """Return one sequence's M-RoPE positions, in time, height and width.

    `kinds` has 0 for each text token and a value of `KINDS` for the others. `grids` has an entry for each image or
    video.
    """
    names = {name for own in grids for name in own}
    given = {name: torch.cat([torch.as_tensor(own[name]) for own in grids if name in own]) for name in names}
    return model.base_model.get_rope_index(kinds[None], mm_token_type_ids=kinds[None], **given)[0][:, 0]


class _Stretch(NamedTuple):
    """The part of a sequence that is in a row."""

    path: Tensor  # its indices in the flattened row
    sequence: Tensor
    part: slice

    @classmethod
    def of(cls, path: Tensor, sequence: Tensor, positions: Tensor) -> "_Stretch":
        start = int(positions.flatten()[int(path[0])])
        length = min(len(path), len(sequence) - start)  # the rest is padding
        return cls(path[:length], sequence, slice(start, start + length))


class Vision:
    """Builds the inputs of the language model inside a vision-language model.

    Each image is encoded once, however many sequences hold it.
    """

    def __init__(self, model: Any, processor: Processor, *, recompute: bool = False) -> None:
        self._model = model
        self._processor = processor
        self._run: Callable[..., Tensor] = self._encode
        if recompute:
            self._run = partial(checkpoint, self._encode, use_reentrant=False)

    def inputs(
        self,
        tokens: Tensor,
        positions: Tensor,
        paths: Sequence[Tensor],
        sequences: Sequence[Tensor],
        media: Mapping[int, Media],
    ) -> dict[str, Any]:
        """Return `inputs_embeds` and `position_ids` for a row, and whatever else the family's language model takes.

        A negative token id stands for a patch of `media[id]`. Each path has the indices in the flattened row of a run
        of its sequence's tokens, and `positions` says which those are.
        """
        embeddings = self._model.get_input_embeddings()(tokens.clamp(min=0))
        inputs: dict[str, Any] = {"position_ids": positions}
        with_media = [
            _Stretch.of(path, sequence, positions)
            for path, sequence in zip(paths, sequences, strict=False)
            if (sequence < 0).any()
        ]
        flat = tokens.flatten().cpu() if with_media else None
        if flat is not None and (flat < 0).any():
            features = self._features(flat, with_media, media).to(embeddings.dtype)
            is_patch = tokens < 0
            embeddings = embeddings.masked_scatter(is_patch[..., None], features[:, 0])
            if features.shape[1] > 1:
                inputs |= {"visual_pos_masks": is_patch, "deepstack_visual_embeds": features.unbind(1)[1:]}
        if hasattr(self._model.base_model, "get_rope_index"):
            axes = positions.flatten().repeat(3, 1)
            for path, sequence, part in with_media:
                own = self._positions(sequence, media)[:, part]
                axes[:, upload(path, axes.device)] = upload(own, axes.device)
            inputs["position_ids"] = axes.view(3, *tokens.shape)
        text = text_model(self._model)
        if getattr(text.config, "hidden_size_per_layer_input", 0):  # each layer looks the tokens up again
            padded = tokens.masked_fill(tokens < 0, text.config.pad_token_id)
            inputs["per_layer_inputs"] = text.get_per_layer_inputs(padded, None)
        return inputs | {"inputs_embeds": embeddings + self._nothing()}

    def _features(self, tokens: Tensor, stretches: Sequence[_Stretch], media: Mapping[int, Media]) -> Tensor:
        """Return the features of each patch among the flattened tokens, in their order."""
        encoded: list[Tensor] = []
        sources = torch.zeros_like(tokens)  # for each patch, its row in all the encoded media
        start = 0
        for token in tokens[tokens < 0].unique().tolist():
            features = self._run(media[token])
            for path, sequence, part in stretches:
                is_patch = sequence == token
                if is_patch[part].any():
                    self._check(sequence.tolist(), token, media[token], len(features))
                    patches = (is_patch.cumsum(0) - 1) % len(features)  # it may be there several times
                    sources[path[is_patch[part]]] = start + patches[part][is_patch[part]]
            encoded.append(features)
            start += len(features)
        return torch.cat(encoded)[sources[tokens < 0]]

    def _check(self, sequence: list[int], token: int, media: Media, features: int) -> None:
        """Raise a `UserError` unless the processor, the model and the sequence agree on the media's tokens."""
        own = self._processor.tokens(token, media)
        if own.count(token) != features:
            raise UserError(
                f"policy.processor_kwargs: the processor gives this {media.kind} {own.count(token)} tokens, "
                f"and the model gives it {features}"
            )
        if sequence[sequence.index(token) - own.index(token) :][: len(own)] != own:
            raise UserError(
                f"the processor of {self._model.config.name_or_path} gives this {media.kind} other tokens than the "
                "policy's does. Settings in policy.processor_kwargs hold for both."
            )

    def _encode(self, media: Media) -> Tensor:
        """Return the media's features as [patches, levels, width].

        The first level is the input embedding. Qwen3-VL has more, which it adds to its first layers' outputs.
        """
        device = self._model.get_input_embeddings().weight.device
        pixels = {
            name: own.to(device) for name, own in self._processor.inputs(media).items() if name not in _TEXT_INPUTS
        }
        encode = getattr(self._model.base_model, f"get_{media.kind}_features")
        output = encode(**pixels, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([_as_matrix(level) for level in levels], dim=1)

    def _positions(self, sequence: Tensor, media: Mapping[int, Media]) -> Tensor:
        kinds = torch.zeros_like(sequence)
        grids = []
        remaining: Counter[int] = Counter()  # text may come between the frames of a video
        for token in sequence[sequence < 0].tolist():
            if not remaining[token]:
                remaining[token] = self._processor.tokens(token, media[token]).count(token)
                kinds[sequence == token] = KINDS[media[token].kind]
                grids.append(self._processor.grids(media[token]))
            remaining[token] -= 1
        return positions_of(self._model, kinds, grids)

    def _nothing(self) -> Tensor | int:
        """Return a zero that depends on the vision weights.

        FSDP needs them to get a gradient on a rank without images.
        """
        if not torch.is_grad_enabled():
            return 0
        text = text_model(self._model)
        parts = (part for part in self._model.base_model.children() if part is not text)
        return sum(p.flatten()[:0].sum() for part in parts for p in part.parameters() if p.requires_grad)


def _as_matrix(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Return an encoder's features as [patches, width]. Some encoders divide them by image, or by tile."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])

"""The input embeddings and positions of a vision-language model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.data.media import Media
from nemo_rl.data.processing import Processor
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import text_model

_TEXT_INPUTS = ("input_ids", "attention_mask", "mm_token_type_ids", "second_per_grid_ts")
KINDS = {"image": 1, "video": 2}  # as transformers numbers them


def positions_of(model: Any, kinds: Tensor, grids: Sequence[Mapping[str, Any]]) -> Tensor:
    """Return one sequence's M-RoPE positions, in time, height and width.

    `kinds` has 0 for each text token and a value of `KINDS` for the others. `grids` has an entry for each image or
    video.
    """
    names = {name for own in grids for name in own}
    given = {name: torch.cat([torch.as_tensor(own[name]) for own in grids if name in own]) for name in names}
    return model.base_model.get_rope_index(kinds[None], mm_token_type_ids=kinds[None], **given)[0][:, 0]


class Vision:
    """Builds the inputs of a vision-language model's body.

    Each image is encoded once, however many sequences hold it.
    """

    def __init__(self, model: Any, processor: Processor, *, recompute: bool = False) -> None:
        self._model = model
        self._processor = processor
        self._run: Callable[..., Tensor] = self._encode
        if recompute:
            self._run = partial(checkpoint, self._encode, use_reentrant=False)

    def inputs(
        self, tokens: Tensor, positions: Tensor, paths: Sequence[Tensor], media: Mapping[int, Media]
    ) -> dict[str, Tensor]:
        """Return `inputs_embeds` and `position_ids` for a row.

        A negative token id stands for a patch of `media[id]`. Each path has a sequence's indices in the flattened
        tokens.
        """
        flat = tokens.flatten().cpu()
        embeddings = self._model.get_input_embeddings()(tokens.clamp(min=0)).flatten(0, -2)
        axes = positions.flatten().repeat(3, 1).cpu() if hasattr(self._model.base_model, "get_rope_index") else None
        with_media = [path for path in paths if (flat[path] < 0).any()]
        for token in flat[flat < 0].unique().tolist():
            features = self._run(media[token])
            patches = torch.zeros_like(flat)
            for path in (path for path in with_media if (flat[path] == token).any()):
                self._check(flat[path].tolist(), token, media[token], len(features))
                places = path[flat[path] == token]
                patches[places] = torch.arange(len(places)) % len(features)  # a sequence may hold it several times
            places = (flat == token).nonzero()[:, 0]
            own = features[patches[places]].to(embeddings.dtype)
            embeddings = embeddings.index_copy(0, places.to(embeddings.device), own)
        if axes is not None:
            for path in with_media:
                axes[:, path] = self._positions(flat[path], media)
            positions = axes.view(3, *tokens.shape).to(tokens.device)
        embeddings = embeddings + self._nothing()
        return {"inputs_embeds": embeddings.view(*tokens.shape, -1), "position_ids": positions}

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
        device = self._model.get_input_embeddings().weight.device
        pixels = {
            name: own.to(device) for name, own in self._processor.inputs(media).items() if name not in _TEXT_INPUTS
        }
        encode = getattr(self._model.base_model, f"get_{media.kind}_features")
        return torch.cat([own.flatten(0, -2) for own in encode(**pixels, return_dict=True).pooler_output])

    def _positions(self, sequence: Tensor, media: Mapping[int, Media]) -> Tensor:
        kinds = torch.zeros_like(sequence)
        grids = []
        for token in (token for token, _ in groupby(sequence.tolist()) if token < 0):
            kinds[sequence == token] = KINDS[media[token].kind]
            grids.append(self._processor.grids(media[token]))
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

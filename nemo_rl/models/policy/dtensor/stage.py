"""Some or all of a transformers model's layers, as a function of a row."""

from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import decoder_layers
from nemo_rl.models.policy.collectives import Group, all_gather, size, span
from nemo_rl.models.policy.head import Head
from nemo_rl.models.policy.interface import Outputs
from nemo_rl.models.policy.row import Row
from nemo_rl.models.vision import Vision


def can_be_staged(model: Any) -> bool:
    """Whether the model is an embedding, layers that hand on only their states, and a norm."""
    plan, body = model.config.base_model_pp_plan, model.base_model
    if not plan or getattr(model.config, "num_kv_shared_layers", None):
        return False
    holders = [child for child in body.children() if any(True for _ in child.parameters())]
    return len(holders) == 3 and holders[0] is model.get_input_embeddings() and not body._parameters


class Stage(nn.Module):
    """Body and head under one `forward`, which FSDP needs in order to gather a head that is never called."""

    def __init__(
        self,
        model: Any,
        head: Head,
        layers: range | None = None,
        sequence_group: Group = None,
        vision: Vision | None = None,
    ) -> None:
        super().__init__()
        self.model, self._head, self._sequence_group = model, head, sequence_group
        self._vision = vision
        self._width = model.get_input_embeddings().embedding_dim
        self._head_name = "score" if head.tokens is None else _name_of(model, model.get_output_embeddings())
        every = decoder_layers(model)
        self.is_first, self.is_last = not layers or layers.start == 0, not layers or layers.stop == len(every)
        self._received: Tensor | None = None
        if not (self.is_first and self.is_last):
            assert layers
            self._keep_only(layers, every)
        if not self.is_first or size(sequence_group) > 1:
            decoder_layers(model)[0].register_forward_pre_hook(self._enter)

    def boundary(self, row: Row) -> tuple[int, ...]:
        """The shape of what passes between stages."""
        return len(row.tokens), row.tokens.shape[1] // size(self._sequence_group), self._width

    def forward(self, row: Row, received: Tensor | None = None) -> Outputs | Tensor:
        inputs: dict[str, Any] = {"position_ids": row.positions, "attend": row.attend} if row.attend else {}
        if self._vision:
            positions = (
                torch.arange(row.tokens.shape[1]).to(row.tokens).expand_as(row.tokens)
                if row.positions is None
                else row.positions
            )
            inputs |= self._vision.inputs(row.tokens, positions, row.paths, row.batch.media)
        elif row.batch.media:
            raise UserError(
                f"a {self.model.config.model_type} model reads only text, and a prompt holds an image or a video"
            )
        elif received is None:
            inputs["input_ids"] = row.tokens
        else:  # it only gives the shape, as a model may scale its embeddings on the way to the first layer
            inputs["inputs_embeds"] = received.new_zeros(()).expand(*row.tokens.shape, self._width)
        self._received = received
        hidden = self.model.base_model(**inputs, use_cache=False).last_hidden_state
        self._received = None
        if not self.is_last:
            return hidden
        layer = self.model.get_submodule(self._head_name)
        return self._head(row, all_gather(hidden, self._sequence_group, 1).flatten(0, 1), layer.weight, layer.bias)

    def _enter(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        own = span(args[0].shape[1], self._sequence_group)
        return args[0][:, own.start : own.stop] if self._received is None else self._received, *args[1:]

    def _keep_only(self, layers: range, every: list[nn.Module]) -> None:
        model, unneeded = self.model, [layer for index, layer in enumerate(every) if index not in layers]
        embedding, _, norm = (child for child in model.base_model.children() if any(True for _ in child.parameters()))
        if not self.is_first:
            unneeded.append(embedding)
        if not self.is_last:
            unneeded += [norm, model.get_submodule(self._head_name)]
        for module in unneeded:
            model.set_submodule(_name_of(model, module), _Skipped())


class _Skipped(nn.Module):
    def forward(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


def _name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)

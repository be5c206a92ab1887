"""A pipeline stage: some or all of a transformers model's layers, called on one micro-batch."""

from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.errors import UserError
from nemo_rl.models.families import is_listed
from nemo_rl.models.huggingface import decoder_layers, text_body
from nemo_rl.models.policy.collectives import Group, all_gather, size, span
from nemo_rl.models.policy.head import Head
from nemo_rl.models.policy.interface import Outputs
from nemo_rl.models.policy.row import Row
from nemo_rl.models.vision import Vision


def can_be_staged(model: Any) -> bool:
    """Return whether the model can be split into pipeline stages.

    It must consist of an embedding, layers that pass on only hidden states, and a norm.
    """
    is_known = is_listed(model.config) or model.config.base_model_pp_plan
    body = model.base_model
    if not is_known or getattr(model.config, "num_kv_shared_layers", None):
        return False
    holders = _children_with_parameters(body)
    return len(holders) == 3 and holders[0] is model.get_input_embeddings() and not body._parameters


class PipelineStage(nn.Module):
    """This rank's layers of a model and, on the last stage, its head.

    Both run under one `forward`. The output layer is never called as a module, so FSDP would not gather it otherwise.
    """

    def __init__(
        self,
        model: Any,
        head: Head,
        layers: range | None = None,
        sequence_group: Group = None,
        vision: Vision | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self._head = head
        self._sequence_group = sequence_group
        self._vision = vision
        self._width = model.get_input_embeddings().embedding_dim
        self._head_name = "score" if head.tokens is None else _name_of(model, model.get_output_embeddings())
        all_layers = decoder_layers(model)
        self.is_first = not layers or layers.start == 0
        self.is_last = not layers or layers.stop == len(all_layers)
        self._received: Tensor | None = None
        if not (self.is_first and self.is_last):
            assert layers
            self._keep_only(layers, all_layers)
        if not self.is_first or size(sequence_group) > 1:
            decoder_layers(model)[0].register_forward_pre_hook(self._replace_input)
        if size(sequence_group) > 1:
            for layer in decoder_layers(model):
                layer.register_forward_pre_hook(self._split_other_inputs)

    def boundary(self, row: Row) -> tuple[int, ...]:
        """Return the shape of the hidden states that pass between stages."""
        return len(row.tokens), row.tokens.shape[1] // size(self._sequence_group), self._width

    def forward(self, row: Row, received: Tensor | None = None) -> Outputs | Tensor:
        """Return the per-token outputs on the last stage, and the hidden states on any other or for a prefix."""
        inputs: dict[str, Any] = {"position_ids": row.positions, "token_mixer": row.mixer} if row.mixer else {}
        if row.routing:
            inputs["routing"] = row.routing
        if self._vision:
            positions = row.positions
            if positions is None:
                positions = torch.arange(row.tokens.shape[1], device=row.tokens.device).expand_as(row.tokens)
            inputs |= self._vision.inputs(row.tokens, positions, row.paths, row.batch.split("tokens"), row.batch.media)
        elif row.batch.media:
            raise UserError(
                f"a {self.model.config.model_type} model reads only text, and a prompt holds an image or a video"
            )
        elif received is None:
            inputs["input_ids"] = row.tokens
        else:
            # A model may scale its input embeddings, so pass a placeholder. A hook feeds `received` to the first layer.
            inputs["inputs_embeds"] = received.new_zeros(()).expand(*row.tokens.shape, self._width)
        self._received = received
        hidden = text_body(self.model)(**inputs, use_cache=False).last_hidden_state
        self._received = None
        if row.prefix:
            return hidden.clone()  # a fused norm returns a view, of which FSDP would warn
        if not self.is_last:
            return hidden
        layer = self.model.get_submodule(self._head_name)
        return self._head(row, all_gather(hidden, self._sequence_group, 1).flatten(0, 1), layer.weight, layer.bias)

    def _replace_input(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give the first layer the previous stage's output, or else this rank's share of the embedded sequence."""
        if self._received is not None:
            return self._received, *args[1:]
        return self._own_tokens(args[0]), *args[1:]

    def _split_other_inputs(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give a layer this rank's share of any embeddings of its own, which Gemma 4 passes after the hidden states."""
        hidden, *others = args
        return hidden, *(self._own_tokens(each) if _is_embedded_row(each) else each for each in others)

    def _own_tokens(self, states: Tensor) -> Tensor:
        own = span(states.shape[1], self._sequence_group)
        return states[:, own.start : own.stop]

    def _keep_only(self, layers: range, all_layers: list[nn.Module]) -> None:
        """Replace the modules that belong to other stages with the identity."""
        model = self.model
        unneeded = [layer for index, layer in enumerate(all_layers) if index not in layers]
        embedding, _, norm = _children_with_parameters(model.base_model)
        if not self.is_first:
            unneeded.append(embedding)
        if not self.is_last:
            unneeded += [norm, model.get_submodule(self._head_name)]
        for module in unneeded:
            model.set_submodule(_name_of(model, module), _Skipped(module))


class _Skipped(nn.Module):
    """Stands in for a module of another stage."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        # A model may ask each of its layers what kind it is.
        vars(self).update({name: value for name, value in vars(module).items() if isinstance(value, str)})

    def forward(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


def _is_embedded_row(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point() and argument.dim() == 3


def _children_with_parameters(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if list(child.parameters())]


def _name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)

"""Receiving a base in 4 bits, for an engine that takes only ordinary weights."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nemo_rl.models.four_bit.layers import part_names, use_four_bit_layers
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.huggingface import blank_model, named_weights


class ReceivedBase:
    """Knows which of the base's tensors a weight sync sends, and turns codes and scales into the trainer's weights.

    Attributes:
        names: The names of the base's tensors in a sync.
    """

    def __init__(self, spec: EngineSpec, dtype: torch.dtype) -> None:
        self._model = blank_model(spec.recipe.config(), torch.float32, "meta")
        use_four_bit_layers(self._model, spec.four_bit_formats, dtype)
        self.names = set(named_weights(self._model))
        self._layer_of = {name: layer for layer in spec.four_bit_formats for name in part_names(layer)}
        self._waiting: dict[str, Tensor] = {}  # a bucket may end between a layer's codes and its scales

    def dequantized(self, weights: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yield the ordinary weights of a bucket, and then those of its 4-bit layers.

        The layers come one at a time, because together they would be several times as large as the bucket.
        """
        ordinary = {name: tensor for name, tensor in weights.items() if name not in self._layer_of}
        if ordinary:
            yield ordinary
        for name, tensor in weights.items():
            if name in ordinary:
                continue
            self._waiting[name] = tensor
            layer = self._layer_of[name]
            if all(part in self._waiting for part in part_names(layer)):
                codes, scales = (self._waiting.pop(part) for part in part_names(layer))
                yield {f"{layer}.weight": self._model.get_submodule(layer).weight_from(codes, scales)}

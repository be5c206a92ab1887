"""Evening out the experts' loads without an auxiliary loss (Wang et al. 2024, and DeepSeek-V3).

Some routers add a bias to each expert's score when they choose, and leave it out of the chosen experts' weights, so it
has no gradient. After each update it rises by a fixed amount for an expert that got fewer tokens than the mean, and
falls for one that got more.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.models.experts.routing import Routing, layers_with_experts
from nemo_rl.models.families import family_of
from nemo_rl.models.huggingface import decoder_layers, named_weights


def router_biases(model: Any) -> dict[str, int | None]:
    """Return the names of a model's router biases, each with its layer's number among the layers with experts.

    The number is None for a bias that cannot be updated. It must be a buffer, which every rank holds whole and in fp32,
    and have one entry for each of a layer's stacked experts.
    """
    attributes = family_of(model.config.get_text_config()).router_bias
    names = {tensor: name for name, tensor in named_weights(model).items()}
    blocks = layers_with_experts(model)
    biases: dict[str, int | None] = {}
    for index, layer in enumerate(decoder_layers(model)):
        own = [tensor for name, tensor in named_weights(layer).items() if name.rpartition(".")[2] in attributes]
        for bias in own:
            fits = len(own) == 1 and index in blocks and bias.shape == (len(blocks[index].experts.down_proj),)
            is_buffer = not isinstance(bias, nn.Parameter)
            biases[names[bias]] = list(blocks).index(index) if fits and is_buffer else None
    return biases


def rate_for(config: Any, rates: float | Mapping[str, float]) -> float:
    """Return a model's rate, given one for all models or one for each `model_type` and a `default`."""
    if not isinstance(rates, Mapping):
        return rates
    keys = (config.model_type, config.get_text_config().model_type, "default")
    return next((rates[key] for key in keys if key in rates), 0.0)


def bias_directions(loads: Tensor) -> Tensor:
    """Return 1 for each expert whose load is below the mean, -1 for one above it, and 0 for one at it."""
    return torch.sign(loads.sum() - loads * len(loads))  # in integers, so that no rounding decides


class LoadCounter:
    """A `Routing` that counts the tokens that each expert gets in one forward pass.

    Args:
        loads: The counts to add to, by the layer's number. Other layers are not counted.
        samples: For each of this rank's tokens, the number of samples that have it. It is 0 for padding.
        tensor_rank: This rank's place among the tensor-parallel ranks, which together count each token once.
        replay: What decides the choices, if not the routers.
    """

    def __init__(self, loads: dict[int, Tensor], samples: Tensor, tensor_rank: int, replay: Routing | None) -> None:
        self._uncounted = dict(loads)
        self._samples = samples
        self._tensor_rank = tensor_rank
        self._replay = replay

    def choose(self, layer: int, own_choice: Tensor) -> Tensor:
        chosen = self._replay.choose(layer, own_choice) if self._replay else own_choice
        loads = self._uncounted.pop(layer, None)  # gradient checkpointing runs a layer twice
        # Under sequence parallelism each rank routes its share. Otherwise all route every token, and one counts.
        shares = self._samples.split(len(chosen))
        if loads is not None and self._tensor_rank < len(shares):
            loads.index_add_(0, chosen.flatten(), shares[self._tensor_rank].repeat_interleave(chosen.shape[1]))
        return chosen

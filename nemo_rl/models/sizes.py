"""A model's parameter counts and layer widths, for memory planning and FLOP counts."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nemo_rl.models.families import family_of, is_listed
from nemo_rl.models.huggingface import can_pack, decoder_layers, is_classifier, is_vision_model, shapes_of
from nemo_rl.models.lora import Lora


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a model, which need only its config and no weights."""

    # Numbers of parameters:
    body: int  # in the decoder layers
    experts: int  # of those, in routed experts
    active: float  # of those, in the matrices that one token passes through
    largest_layer: int
    ends: int  # outside the decoder layers: the embedding, the head and any vision tower
    adapter: int  # in the LoRA adapter
    expert_adapter: int  # of those, on routed experts
    active_adapter: int  # of the adapter's, those that one token passes through
    four_bit: int  # of the body's, those that are held in 4 bits
    largest_four_bit: int  # in one matrix, which is dequantised for each of its products
    # The shape of the model:
    layers: int
    hidden: int
    queries: int  # attention heads x head size
    keys: int  # key-value heads x head size
    feed_forward: float  # the feed-forward units that one token passes through
    norms: int  # the total width of a layer's norms
    outputs: int  # the vocabulary's size, or 1 for a scalar head
    key_heads: int
    routes: int  # the experts that a token passes through, or 0 in a dense model
    attention_layers: int  # those that keep keys and values
    states: int  # the numbers in all recurrent and convolution states of one sequence
    recurrent_width: int  # the inputs of one recurrent layer for one token, or 0 if there is none
    is_plain: bool  # whether it reads only text, and mixes tokens only through plain attention
    has_fused_norms: bool  # on the DTensor backend

    @classmethod
    def of(cls, model: Any, lora: Lora | None, four_bit_layers: Sequence[Any] = ()) -> "ModelSizes":
        """Measure a transformers model, which may be on the meta device."""
        text = model.config.get_text_config()
        shapes = shapes_of(model)
        layer_config = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text
        heads = getattr(layer_config, "num_attention_heads", 0)
        size = getattr(layer_config, "head_dim", None) or text.hidden_size // max(1, heads)
        key_heads = getattr(layer_config, "num_key_value_heads", None) or heads
        queries = heads * size
        keys = key_heads * size
        family = family_of(model.config)
        experts_per_token = getattr(layer_config, family.experts_per_token, None) or 1
        layers, sums = _count_weights(model, experts_per_token, queries, keys)
        recurrent = _recurrent_modules(model)
        channels = sum(len(weight) for module in recurrent[:1] for weight in _convolution_weights(module))
        depth = max(1, len(layers))
        hidden = text.hidden_size
        attention = 2 * hidden * (queries + keys)
        adapter = sum(map(math.prod, lora.shapes.values())) if lora else 0
        expert_factors = [shape for shape in lora.shapes.values() if len(shape) == 3] if lora else []
        expert_adapter = sum(map(math.prod, expert_factors))
        per_expert = sum(math.prod(shape[1:]) for shape in expert_factors)
        four_bit = [layer.weight.numel() for layer in four_bit_layers]
        return cls(
            body=layers.total(),
            experts=sums["experts"],
            active=sums["active"],
            largest_layer=max(layers.values(), default=0),
            ends=sum(map(math.prod, shapes.values())) - layers.total(),
            adapter=adapter,
            expert_adapter=expert_adapter,
            active_adapter=adapter - expert_adapter + per_expert * experts_per_token,
            four_bit=sum(four_bit),
            largest_four_bit=max(four_bit, default=0),
            layers=depth,
            hidden=hidden,
            queries=queries,
            keys=keys,
            feed_forward=max(0, sums["active"] / depth - attention) / (3 * hidden),
            norms=sums["norms"] // depth,
            outputs=1 if is_classifier(model.config) else text.vocab_size,
            key_heads=key_heads,
            routes=experts_per_token if sums["experts"] else 0,
            attention_layers=_count_attention_layers(model) if recurrent else depth,
            states=sum(map(_state_size, recurrent)),
            recurrent_width=channels,
            is_plain=can_pack(model.config) and not family.recurrent_layer and not is_vision_model(model.config),
            has_fused_norms=is_listed(text),
        )

    @property
    def weights(self) -> int:
        """The number of parameters, without the adapter's."""
        return self.body + self.ends

    @property
    def head(self) -> int:
        """The number of parameters in the output layer."""
        return self.hidden * self.outputs


def _count_weights(model: Any, experts_per_token: int, queries: int, keys: int) -> tuple[Counter[str], Counter[str]]:
    """Return the parameters of each decoder layer, and the sums over all layers of `experts`, `active` and `norms`."""
    family = family_of(model.config)
    tower = (family.image_encoder, *family.audio_modules) if family.image_encoder else ()
    layers = Counter[str]()
    sums = Counter[str]()
    for name, shape in shapes_of(model).items():
        layer = next((part for part in name.split(".") if part.isdecimal()), None)
        if layer is None or name.startswith(tower):
            continue
        count = math.prod(shape)
        layers[layer] += count
        if ".experts." in name and len(shape) == 3:  # the stacked matrices of routed experts
            sums["experts"] += count
            sums["active"] += count // shape[0] * experts_per_token
        elif len(shape) > 1:
            sums["active"] += count
        if "q_norm" in name:  # it is applied to every head
            sums["norms"] += queries
        elif "k_norm" in name:
            sums["norms"] += keys
        elif "norm" in name or ".ln_" in name:
            sums["norms"] += count
    return layers, sums


def _recurrent_modules(model: Any) -> list[Any]:
    recurrent = family_of(model.config).recurrent_layer
    return [module for module in model.modules() if recurrent and type(module).__name__ == recurrent.class_name]


def _count_attention_layers(model: Any) -> int:
    children = (child for layer in decoder_layers(model) for child in layer.children())
    return sum("Attention" in type(child).__name__ for child in children)


def _convolution_weights(module: Any) -> list[Tensor]:
    return [child.weight for child in module.children() if isinstance(child, nn.Conv1d)]


def _state_size(module: Any) -> int:
    """Count the numbers that one recurrent layer keeps for a sequence."""
    total = sum(weight.numel() for weight in _convolution_weights(module))
    if hasattr(module, "A_log"):  # it has a recurrence, whose state is a key's size x the width of all values
        total += (getattr(module, "head_k_dim", None) or module.ssm_state_size) * module.out_proj.in_features
    return total

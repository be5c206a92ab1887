"""A model's parameter counts and layer widths, for memory planning and FLOP counts."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from nemo_rl.models.families import family_of
from nemo_rl.models.huggingface import can_pack, is_classifier, is_vision_model, shapes_of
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
    is_plain: bool  # whether it reads only text, and mixes tokens only through plain attention

    @classmethod
    def of(cls, model: Any, lora: Lora | None) -> "ModelSizes":
        """Measure a transformers model, which may be on the meta device."""
        text = model.config.get_text_config()
        shapes = shapes_of(model)
        layer_config = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text
        heads = getattr(layer_config, "num_attention_heads", 0)
        size = getattr(layer_config, "head_dim", None) or text.hidden_size // max(1, heads)
        key_heads = getattr(layer_config, "num_key_value_heads", None) or heads
        queries = heads * size
        keys = key_heads * size
        experts_per_token = getattr(layer_config, "num_experts_per_tok", None) or 1
        layers = Counter[str]()
        sums = Counter[str]()
        family = family_of(model.config)
        tower = (family.image_encoder, *family.audio_modules) if family.image_encoder else ()
        for name, shape in shapes.items():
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
        depth = max(1, len(layers))
        hidden = text.hidden_size
        attention = 2 * hidden * (queries + keys)
        return cls(
            body=layers.total(),
            experts=sums["experts"],
            active=sums["active"],
            largest_layer=max(layers.values(), default=0),
            ends=sum(map(math.prod, shapes.values())) - layers.total(),
            adapter=sum(map(math.prod, lora.shapes.values())) if lora else 0,
            layers=depth,
            hidden=hidden,
            queries=queries,
            keys=keys,
            feed_forward=max(0, sums["active"] / depth - attention) / (3 * hidden),
            norms=sums["norms"] // depth,
            outputs=1 if is_classifier(model.config) else text.vocab_size,
            key_heads=key_heads,
            routes=experts_per_token if sums["experts"] else 0,
            is_plain=can_pack(model.config) and not family.recurrent_layer and not is_vision_model(model.config),
        )

    @property
    def weights(self) -> int:
        """The number of parameters, without the adapter's."""
        return self.body + self.ends

    @property
    def head(self) -> int:
        """The number of parameters in the output layer."""
        return self.hidden * self.outputs

"""A model's sizes, from its config alone."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from nemo_rl.models.huggingface import VISION_TOWERS, can_pack, is_classifier, is_vision_model, shapes_of
from nemo_rl.models.lora import Lora


@dataclass(frozen=True)
class ModelSizes:
    """The first six count weights, and most of the rest are widths."""

    body: int  # in the layers
    experts: int  # of those
    active: float  # of those, for one token
    largest_layer: int
    ends: int  # the embedding, the head and any vision tower
    adapter: int
    layers: int
    hidden: int
    queries: int
    keys: int
    feed_forward: float  # that one token passes through
    norms: int  # the widths of a layer's norms together
    outputs: int
    key_heads: int
    routes: int  # the experts that a token passes through, or 0 in a dense model
    is_plain: bool  # it reads text alone, and its tokens meet only in plain attention

    @classmethod
    def of(cls, model: Any, lora: Lora | None) -> "ModelSizes":
        """`model` needs no weights."""
        text, shapes = model.config.get_text_config(), shapes_of(model)
        first = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text
        heads = getattr(first, "num_attention_heads", 0)
        size = getattr(first, "head_dim", None) or text.hidden_size // max(1, heads)
        key_heads = getattr(first, "num_key_value_heads", None) or heads
        queries, keys = heads * size, key_heads * size
        chosen = getattr(first, "num_experts_per_tok", None) or 1
        layers, sums = Counter[str](), Counter[str]()
        tower = VISION_TOWERS.get(model.config.model_type, ())
        for name, shape in shapes.items():
            if not name.startswith(tower) and (layer := next((p for p in name.split(".") if p.isdecimal()), None)):
                count, is_routed = math.prod(shape), ".experts." in name and len(shape) == 3
                layers[layer] += count
                sums["experts"] += count * is_routed
                sums["active"] += count // shape[0] * chosen if is_routed else count * (len(shape) > 1)
                if "norm" in name or ".ln_" in name:
                    sums["norms"] += queries if "q_norm" in name else keys if "k_norm" in name else count
        depth, hidden = max(1, len(layers)), text.hidden_size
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
            routes=chosen if sums["experts"] else 0,
            is_plain=can_pack(model.config) and not is_vision_model(model.config),
        )

    @property
    def weights(self) -> int:
        return self.body + self.ends

    @property
    def head(self) -> int:
        return self.hidden * self.outputs

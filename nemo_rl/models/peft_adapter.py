"""Reading an adapter in peft's format. That has many variants, so peft itself loads it."""

import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

from nemo_rl.checkpoint.shards import Lazy, Weights
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.adapted_linear import linear_layers, matrix_of
from nemo_rl.models.frozen_adapter import Ranks
from nemo_rl.models.huggingface import named_weights
from nemo_rl.models.pretrained import in_memory

_FIRST_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")


def peft_ranks(folder: str, model: Any) -> Ranks:
    """Return the rank of the adapter's LoRA factors on each of the model's linear layers that has them."""
    layers = linear_layers(model)
    ranks = {}
    with safe_open(Path(folder, "adapter_model.safetensors"), "pt") as file:
        for key in file.keys():  # noqa: SIM118 (it is no mapping)
            match = _FIRST_FACTOR.fullmatch(key)
            if match and match[1] in layers:
                ranks[match[1]] = file.get_slice(key).get_shape()[0]
    return ranks


def with_peft_adapter(folder: str, base: Weights, model: Any) -> Weights:
    """Return `base` with the adapter's LoRA factors as a frozen adapter, and all its other changes merged in.

    `model` is a blank one in fp32, which this fills.
    """
    from peft import PeftModel  # which takes a second to import
    from peft.tuners.lora import LoraLayer

    ranks = peft_ranks(folder, model)
    plain = frozen_adapter.merged(base, model)
    for name, tensor in named_weights(model).items():
        tensor.copy_(plain[name].whole())

    adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
    factors = {name: weight for name, weight in base.items() if frozen_adapter.is_factor(name)}
    for name in ranks:
        layer = model.get_submodule(name)
        if not isinstance(layer, LoraLayer):
            raise UserError(f"{folder} has LoRA factors for {name}, which is none of its target_modules")
        a = layer.lora_A["default"].weight
        b = layer.lora_B["default"].weight * layer.scaling["default"]
        factors |= frozen_adapter.extended(factors, name, Lazy.of(a), Lazy.of(b))

    model = adapted.merge_and_unload()
    for name, layer in linear_layers(model).items():  # take out of the weights what the factors hold
        name_a, name_b = frozen_adapter.factor_names(name)
        if name_a in factors:
            matrix_of(layer).detach().sub_(factors[name_b].whole().float() @ factors[name_a].whole().float())
    return in_memory(model) | factors

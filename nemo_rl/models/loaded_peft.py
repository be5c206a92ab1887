"""Separating a model that was given as an object into a plain transformers model and its peft adapter."""

import copy
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from nemo_rl.config import objects
from nemo_rl.errors import UserError


class LoadedAdapter(NamedTuple):
    """The contents of an adapter's two files in peft's format."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


def split_off_adapter(given: Any) -> tuple[Any, LoadedAdapter | None]:
    """Return a copy of the model without any peft layers, and its adapter if it has one."""
    model = given.get_base_model() if objects.is_instance_of(given, "peft", "PeftModel") else given
    _require_standard(model)
    # Saving changes a model's config, and the user's object must stay as it is. The copy shares all tensors.
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    plain = copy.deepcopy(model, memo=shared)
    if not getattr(given, "peft_config", None):
        if any(objects.is_instance_of(layer, "peft", "BaseTunerLayer") for layer in model.modules()):
            raise UserError("the model has peft's layers but not their config. Pass the PeftModel that wraps it.")
        return plain, None

    adapter = _read_adapter(given, model)
    _remove_peft_layers(plain)
    vars(plain).pop("peft_config", None)
    plain._hf_peft_config_loaded = False
    return plain, adapter


def _read_adapter(given: Any, model: Any) -> LoadedAdapter:
    """Copy the active adapter of `given`, which is `model` itself or a `PeftModel` around it."""
    from peft import get_peft_model_state_dict  # here, because importing peft takes a second
    from peft.tuners.tuners_utils import BaseTunerLayer

    name = _active_adapter([layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)])
    config = given.peft_config[name].to_dict()
    if "init_lora_weights" in config:  # PiSSA and its like have changed the base already, and must not do so again
        config["init_lora_weights"] = True
    prefix = "base_model.model." if given is model else ""  # a PeftModel's names have it already
    tensors = {}
    for key, tensor in get_peft_model_state_dict(given, adapter_name=name, save_embedding_layers=False).items():
        tensors[prefix + key] = tensor.detach().to("cpu", copy=True).contiguous()
    return LoadedAdapter(config, tensors)


def _remove_peft_layers(parent: nn.Module) -> None:
    """Replace each of peft's wrappers below `parent` with the layer that it wraps."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for name, child in parent.named_children():
        while isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            child = child.get_base_layer() if isinstance(child, BaseTunerLayer) else child.original_module
        setattr(parent, name, child)
        _remove_peft_layers(child)


def _require_standard(model: Any) -> None:
    """Refuse a model that could not be rebuilt from its saved config and weights."""
    if not type(model).__module__.startswith("transformers."):
        raise UserError(
            f"{type(model).__name__} is not one of transformers' own classes. The run rebuilds the model from its "
            "config and weights, so that class's code would not run."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("some of the model's weights are not in memory. Load it without offloading, or give its name.")


def _active_adapter(layers: list[Any]) -> str:
    """Return the name of the one adapter that the model computes with."""
    if not layers:
        raise UserError("the peft model tunes a prompt, which a run cannot start from. Pass its base model.")
    if any(layer.merged or layer.disable_adapters for layer in layers):
        raise UserError("the peft model's adapter is merged or disabled. Pass model.merge_and_unload() or .unload().")
    names = {name for layer in layers for name in layer.active_adapters}
    if len(names) != 1:
        raise UserError(f"the peft model has {len(names)} active adapters. Choose one with set_adapter, or merge them.")
    return names.pop()

"""Reading an adapter in peft's format. That has many variants, so peft itself interprets it."""

import re
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.checkpoint.shards import Box, LazyTensor, Weights
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.adapted_linear import linear_layers, matrix_of
from nemo_rl.models.frozen_adapter import Ranks
from nemo_rl.models.huggingface import blank_model, is_tied, named_weights, shapes_of, skeleton
from nemo_rl.models.model_files import adapter_tensors, are_equal
from nemo_rl.models.unused_tensors import some_of
from nemo_rl.models.whole_model import WholeModel

PREFIX = "base_model.model."  # of every tensor in an adapter's file

_FIRST_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others, such as PiSSA, change the base's weights

Factors = dict[str, tuple[LazyTensor, LazyTensor]]  # A, and B with the scaling in it, by the name of the layer


def adapted_model(folder: str, config: Any) -> WholeModel:
    """Return the model that the adapter was made on: a multimodal model, or only its language model."""
    whole = WholeModel(config)
    if not whole.has_towers:
        return whole
    own_layers = {name for name, _ in whole.model.named_modules()} - {name for name, _ in whole.trained.named_modules()}
    for key in adapter_tensors(folder):
        parts = key.removeprefix(PREFIX).split(".")
        if ".".join(parts[:2]) in own_layers:
            return whole
    return WholeModel(config, with_towers=False)


def peft_ranks(folder: str, model: Any) -> Ranks:
    """Return the rank of the adapter's LoRA factors on each of the model's linear layers that has them."""
    layers = linear_layers(model)
    ranks = {}
    for key, tensor in adapter_tensors(folder).items():
        match = _FIRST_FACTOR.fullmatch(key)
        if match and match[1] in layers:
            ranks[match[1]] = tensor.shape[0]
    return ranks


def with_peft_adapter(folder: str, base: Weights, model: Any, *, untie: bool) -> Weights:
    """Return `base` with the adapter's LoRA factors as a frozen adapter, and all its other changes merged in.

    `model` is a skeleton of the model that the adapter was made on. With `untie`, the result has a head of its own.
    """
    weights = dict(base)
    factors = _plain_factors(folder, model)
    if factors is None:
        factors, changed = _load_with_peft(folder, base, model, untie)
        weights |= changed
    for layer, (a, b) in factors.items():
        weights |= frozen_adapter.extended(weights, layer, a, b)
    return weights


def _wrapped(folder: str, model: Any, *, on_meta: bool) -> Any:
    """Give the model the adapter's layers, without their values."""
    from peft import PeftConfig, PeftModel  # which takes a second to import

    options = PeftConfig.from_pretrained(folder)
    options.inference_mode = True
    if options.task_type == "SEQ_CLS":  # as peft's class for classifiers does
        options.modules_to_save = [*(options.modules_to_save or ()), "score"]
    with warnings.catch_warnings(action="ignore"):  # of tied layers, which we see to
        return PeftModel(model, options, low_cpu_mem_usage=on_meta)


def _plain_factors(folder: str, model: Any) -> Factors | None:
    """Return the factors if the adapter is nothing but ordinary LoRA on linear layers, which needs no base weights."""
    from peft import PeftConfig
    from peft.tuners.lora import LoraLayer

    options = PeftConfig.from_pretrained(folder)
    tensors = adapter_tensors(folder)
    ranks = peft_ranks(folder, model)
    if options.peft_type != "LORA" or options.init_lora_weights not in _PLAIN_STARTS or options.modules_to_save:
        return None
    if tensors.keys() != {f"{PREFIX}{layer}.lora_{factor}.weight" for layer in ranks for factor in "AB"}:
        return None
    adapted = _wrapped(folder, skeleton(model.config, whole=True), on_meta=True).get_base_model()
    layers = {name: layer for name, layer in adapted.named_modules() if isinstance(layer, LoraLayer)}
    if layers.keys() != ranks.keys() or options.task_type == "SEQ_CLS":
        return None
    factors = {}
    for name, layer in layers.items():
        a = tensors[f"{PREFIX}{name}.lora_A.weight"]
        b = tensors[f"{PREFIX}{name}.lora_B.weight"]
        expected = (layer.lora_A["default"].weight.shape, layer.lora_B["default"].weight.shape)
        if layer.lora_variant or (a.shape, b.shape) != expected:
            return None
        scaling = layer.scaling["default"]
        factors[name] = (
            LazyTensor(a.shape, partial(_scaled, a, 1.0)),
            LazyTensor(b.shape, partial(_scaled, b, scaling)),
        )
    return factors


def _scaled(factor: LazyTensor, scaling: float, box: Box) -> Tensor:
    return factor.read(box).float() * scaling


@torch.no_grad()
def _load_with_peft(folder: str, base: Weights, like: Any, untie: bool) -> tuple[Factors, Weights]:
    """Return the adapter's factors, and the weights that it changes besides. This holds the whole model in fp32."""
    from peft.tuners.lora import LoraLayer

    model = blank_model(like.config, torch.float32, "cpu", whole=True)
    before = frozen_adapter.merged(base, like)
    for name, tensor in named_weights(model).items():
        tensor.copy_(before[name].whole())
    head = model.get_output_embeddings()
    was_tied = head is not None and is_tied(model.config)
    adapted = _wrapped(folder, model, on_meta=False)
    _load_every_tensor(adapted, folder, type(model).__name__)

    factors: Factors = {}
    merged_anyway = {}
    for name in peft_ranks(folder, like):
        layer = model.get_submodule(name)
        if not isinstance(layer, LoraLayer):
            raise UserError(f"{folder} has LoRA factors for {name}, which is none of its target_modules")
        a = layer.lora_A["default"].weight
        b = layer.lora_B["default"].weight * layer.scaling["default"]
        factors[name] = (LazyTensor.of(a), LazyTensor.of(b))
        if layer.lora_variant:  # such as DoRA, whose change is more than the product
            merged_anyway[name] = (a, b)
        else:
            layer.lora_B["default"].weight.zero_()
    if was_tied:  # or merging a change into one of the two would change the other too
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
    with warnings.catch_warnings(action="ignore"):
        model = adapted.merge_and_unload()

    after = model.state_dict()
    if extra := list(after.keys() - like.state_dict().keys()):
        raise UserError(f"the adapter in {folder} adds {some_of(extra)}, for which the model has no place")
    for name, (a, b) in merged_anyway.items():
        matrix_of(model.get_submodule(name)).sub_(b @ a)
    changed = {}
    for name in shapes_of(like):
        if not are_equal(LazyTensor.of(after[name]), before[name]):
            if frozen_adapter.factor_names(name.removesuffix(".weight"))[0] in base:  # these stay beside the weight
                after[name] -= before[name].whole() - base[name].whole()
            changed[name] = LazyTensor.of(after[name])
    if was_tied:
        changed |= _own_head(folder, model, untie)
    return factors, changed


def _load_every_tensor(adapted: Any, folder: str, kind: str) -> None:
    """peft skips tensors that fit nowhere, and leaves layers without any as they were made."""
    try:
        with warnings.catch_warnings(action="ignore"):
            report = adapted.load_adapter(folder, "default", torch_device="cpu")
    except KeyError as error:
        raise UserError(f"the adapter in {folder} has no weights for {error.args[0]}") from error
    if report.unexpected_keys:
        names = [key.removeprefix(PREFIX).replace(".default", "") for key in report.unexpected_keys]
        raise UserError(
            f"the adapter in {folder} holds tensors that fit no layer of a {kind} with its adapter_config.json: "
            f"{some_of(names)}"
        )
    if report.missing_keys:
        names = [key.removeprefix(PREFIX).replace(".default", "") for key in report.missing_keys]
        raise UserError(f"the adapter in {folder} has no weights for {some_of(names)}")


def _own_head(folder: str, model: Any, untie: bool) -> Weights:
    """Return the head of a model that was tied, if it is to be a weight of its own."""
    head = model.get_output_embeddings()
    name = next(f"{path}.weight" for path, module in model.named_modules() if module is head)
    if untie:
        return {name: LazyTensor.of(head.weight)}
    if not torch.equal(head.weight, model.get_input_embeddings().weight):
        raise UserError(f"the adapter in {folder} makes {name} differ from the embedding that it is tied to")
    return {}

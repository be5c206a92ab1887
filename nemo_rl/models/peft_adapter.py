"""Reading an adapter in peft's format.

Ordinary LoRA is read straight from its file. The format has many other variants, such as DoRA and modules to save, and
for those peft itself loads the adapter and we compare the model before and after.
"""

import re
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.checkpoint.shards import Box, LazyTensor, Weights
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.adapted_layers import BaseWeight
from nemo_rl.models.adapted_linear import linear_layers, matrix_of
from nemo_rl.models.experts.stacked import stacked_experts
from nemo_rl.models.frozen_adapter import Ranks
from nemo_rl.models.huggingface import blank_model, is_tied, named_weights, shapes_of, skeleton, vocabulary_weights
from nemo_rl.models.model_files import adapter_tensors, are_equal
from nemo_rl.models.peft_experts import Wrapper, expert_wrappers, from_peft, parameter_wrappers
from nemo_rl.models.unused_tensors import some_of
from nemo_rl.models.whole_model import WholeModel

PREFIX = "base_model.model."  # every tensor's name in an adapter's file begins with this

_LORA_A = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")
# The initialisations that leave the base's weights alone, unlike PiSSA and others.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")

Factors = dict[str, tuple[LazyTensor, LazyTensor]]  # A, and B with the scaling in it, by the name of the layer


def adapted_model(folder: str, config: Any) -> WholeModel:
    """Return the model that the adapter was made on: a multimodal model, or only its language model."""
    whole = WholeModel(config)
    if not whole.has_towers:
        return whole
    only_in_whole = dict(whole.model.named_modules()).keys() - dict(whole.trained.named_modules()).keys()
    for key in adapter_tensors(folder):
        parts = key.removeprefix(PREFIX).split(".")
        if ".".join(parts[:2]) in only_in_whole:  # such as `model.language_model`
            return whole
    return WholeModel(config, with_towers=False)


def peft_ranks(folder: str, model: Any) -> Ranks:
    """Return the rank of the adapter's LoRA factors on each linear layer and projection of experts that has them."""
    ranks = _linear_ranks(folder, model)
    names_of_experts = {path.rpartition(".")[2] for path in stacked_experts(model)}
    if any(".lora_A." in key and names_of_experts.intersection(key.split(".")) for key in adapter_tensors(folder)):
        # The file does not say which projection a factor belongs to.
        for layer, wrapper in expert_wrappers(_adapted_skeleton(folder, model), model).items():
            ranks[layer] = wrapper.module.r["default"]
    return ranks


def _linear_ranks(folder: str, model: Any) -> Ranks:
    layers = linear_layers(model)
    ranks = {}
    for key, tensor in adapter_tensors(folder).items():
        match = _LORA_A.fullmatch(key)
        if match and match[1] in layers:
            ranks[match[1]] = tensor.shape[0]
    return ranks


def with_peft_adapter(folder: str, base: Weights, model: Any, *, untie: bool) -> Weights:
    """Return `base` with the adapter's LoRA factors as a frozen adapter, and all its other changes merged in.

    `model` is a skeleton of the model that the adapter was made on. With `untie`, the result has a head of its own.
    """
    weights = dict(base)
    factors, changed = _read_plain_lora(folder, base, model) or _load_with_peft(folder, base, model, untie)
    weights |= changed
    for layer, (a, b) in factors.items():
        weights |= frozen_adapter.extended(weights, layer, a, b)
    return weights


def _wrap_with_peft(folder: str, model: Any, *, on_meta: bool) -> Any:
    """Return a `PeftModel` that adds the adapter's layers to the model. Their values are not loaded."""
    from peft import PeftConfig, PeftModel  # here, because importing peft takes a second

    options = PeftConfig.from_pretrained(folder)
    options.inference_mode = True
    if on_meta:  # the other initialisations read the base's values
        options.init_lora_weights = True
    if options.task_type == "SEQ_CLS":  # as peft's class for classifiers does
        options.modules_to_save = [*(options.modules_to_save or ()), "score"]
    with warnings.catch_warnings(action="ignore"):  # peft warns of tied layers, which `_own_head` handles
        return PeftModel(model, options, low_cpu_mem_usage=on_meta)


def _adapted_skeleton(folder: str, model: Any) -> Any:
    """Return a new skeleton of the model, with the layers that peft adds for the adapter."""
    return _wrap_with_peft(folder, skeleton(model.config, whole=True), on_meta=True).get_base_model()


def _read_plain_lora(folder: str, base: Weights, model: Any) -> tuple[Factors, Weights] | None:
    """Return the factors and the other changed weights if the adapter is only ordinary LoRA, and otherwise None.

    A matrix that cannot keep factors beside it, such as a router's, has them merged in when it is read. This reads
    none of the base's weights.
    """
    from peft import PeftConfig
    from peft.tuners.lora import LoraLayer

    options = PeftConfig.from_pretrained(folder)
    tensors = adapter_tensors(folder)
    if options.peft_type != "LORA" or options.init_lora_weights not in PLAIN_INITS or options.modules_to_save:
        return None
    if options.task_type == "SEQ_CLS" or not all(key.endswith((".lora_A.weight", ".lora_B.weight")) for key in tensors):
        return None
    adapted = _adapted_skeleton(folder, model)
    layers = {path: layer for path, layer in adapted.named_modules() if isinstance(layer, LoraLayer)}
    if tensors.keys() != {f"{PREFIX}{path}.lora_{factor}.weight" for path in layers for factor in "AB"}:
        return None

    stored = {}
    for path, layer in layers.items():
        a = tensors[f"{PREFIX}{path}.lora_A.weight"]
        b = tensors[f"{PREFIX}{path}.lora_B.weight"]
        if layer.lora_variant or "default" not in layer.lora_A:
            return None
        if (a.shape, b.shape) != (layer.lora_A["default"].weight.shape, layer.lora_B["default"].weight.shape):
            return None
        stored[path] = (
            LazyTensor(a.shape, partial(_read_scaled, a, 1.0)),
            LazyTensor(b.shape, partial(_read_scaled, b, layer.scaling["default"])),
        )

    factors = {layer: stored.pop(layer) for layer in _linear_ranks(folder, model)}
    for layer, (path, module) in expert_wrappers(adapted, model).items():
        factors[layer] = from_peft(*stored.pop(path), module.num_experts)
    changed = {}
    may_be_tied = vocabulary_weights(model)
    for name, (path, _) in parameter_wrappers(adapted).items():
        if path in stored and name not in may_be_tied and len(base[name].shape) == 2:
            changed[name] = frozen_adapter.plus_product(base[name], *stored.pop(path))
    return None if stored else (factors, changed)


def _read_scaled(factor: LazyTensor, scaling: float, box: Box) -> Tensor:
    return factor.read(box).float() * scaling


@torch.no_grad()
def _load_with_peft(folder: str, base: Weights, model_skeleton: Any, untie: bool) -> tuple[Factors, Weights]:
    """Return the adapter's factors, and the weights that it changes besides. This holds the whole model in fp32."""
    model = blank_model(model_skeleton.config, torch.float32, "cpu", whole=True)
    before = frozen_adapter.merged(base, model_skeleton)
    for name, tensor in named_weights(model).items():
        tensor.copy_(before[name].whole())
    head = model.get_output_embeddings()
    was_tied = head is not None and is_tied(model.config)
    adapted = _wrap_with_peft(folder, model, on_meta=False)
    _load_every_tensor(adapted, folder, type(model).__name__)

    factors, variants = _take_factors(folder, model, _linear_ranks(folder, model_skeleton))
    for layer, wrapper in expert_wrappers(model, model_skeleton).items():
        factors[layer] = _take_expert_factors(wrapper)
    if was_tied:  # or merging a change into one of the two would change the other too
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
    with warnings.catch_warnings(action="ignore"):
        model = adapted.merge_and_unload()

    after = model.state_dict()
    if extra := list(after.keys() - model_skeleton.state_dict().keys()):
        raise UserError(f"the adapter in {folder} adds {some_of(extra)}, for which the model has no place")
    for name, (a, b) in variants.items():  # peft has merged these products, which the frozen adapter adds again
        matrix_of(model.get_submodule(name)).sub_(b @ a)
    changed = {}
    adapted_in_base = {BaseWeight.of(model_skeleton, layer).name for layer in frozen_adapter.layers_in(base)}
    for name in shapes_of(model_skeleton):
        if are_equal(LazyTensor.of(after[name]), before[name]):
            continue
        if name in adapted_in_base:  # the base's own frozen adapter was merged above, and must stay beside the weight
            after[name] -= before[name].whole() - base[name].whole()
        changed[name] = LazyTensor.of(after[name])
    if was_tied:
        changed |= _own_head(folder, model, untie)
    return factors, changed


def _take_factors(folder: str, model: Any, ranks: Ranks) -> tuple[Factors, dict[str, tuple[Tensor, Tensor]]]:
    """Return the LoRA factors of a model that peft has adapted, and separately those of its variant layers.

    An ordinary layer's B is set to zero, so that peft's merge leaves its weight alone. A variant such as DoRA changes
    the weight by more than the product, so it is merged, and the caller subtracts the product afterwards.
    """
    from peft.tuners.lora import LoraLayer

    factors: Factors = {}
    variants = {}
    for name in ranks:
        layer = model.get_submodule(name)
        if not isinstance(layer, LoraLayer):
            raise UserError(f"{folder} has LoRA factors for {name}, which is none of its target_modules")
        a = layer.lora_A["default"].weight
        b = layer.lora_B["default"].weight * layer.scaling["default"]
        factors[name] = (LazyTensor.of(a), LazyTensor.of(b))
        if layer.lora_variant:
            variants[name] = (a, b)
        else:
            layer.lora_B["default"].weight.zero_()
    return factors, variants


def _take_expert_factors(wrapper: Wrapper) -> tuple[LazyTensor, LazyTensor]:
    """Return the factors of one projection of experts, and set its B to zero, so that peft's merge leaves it alone."""
    layer = wrapper.module
    a = layer.lora_A["default"].weight
    b = layer.lora_B["default"].weight * layer.scaling["default"]
    layer.lora_B["default"].weight.zero_()
    return from_peft(LazyTensor.of(a), LazyTensor.of(b), layer.num_experts)


def _load_every_tensor(adapted: Any, folder: str, class_name: str) -> None:
    """Load the adapter's values, and refuse any that are missing or left over. peft itself would accept both."""
    try:
        with warnings.catch_warnings(action="ignore"):
            report = adapted.load_adapter(folder, "default", torch_device="cpu")
    except KeyError as error:
        raise UserError(f"the adapter in {folder} has no weights for {error.args[0]}") from error
    if report.unexpected_keys:
        names = [key.removeprefix(PREFIX).replace(".default", "") for key in report.unexpected_keys]
        raise UserError(
            f"the adapter in {folder} holds tensors that fit no layer of a {class_name} with its adapter_config.json: "
            f"{some_of(names)}"
        )
    if report.missing_keys:
        names = [key.removeprefix(PREFIX).replace(".default", "") for key in report.missing_keys]
        raise UserError(f"the adapter in {folder} has no weights for {some_of(names)}")


def _own_head(folder: str, model: Any, untie: bool) -> Weights:
    """Return the head of a formerly tied model if `untie` is set. Otherwise check that it equals the embedding."""
    head = model.get_output_embeddings()
    name = next(f"{path}.weight" for path, module in model.named_modules() if module is head)
    if untie:
        return {name: LazyTensor.of(head.weight)}
    if not torch.equal(head.weight, model.get_input_embeddings().weight):
        raise UserError(f"the adapter in {folder} makes {name} differ from the embedding that it is tied to")
    return {}

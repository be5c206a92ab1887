"""Writing the adapters of one or more LoRA stages as one adapter in peft's format."""

import re
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from nemo_rl.checkpoint.shards import LazyTensor, Weights
from nemo_rl.errors import UserError
from nemo_rl.models import frozen_adapter
from nemo_rl.models.adapted_layers import BaseWeight, is_expert_layer
from nemo_rl.models.export_model import save_tensors, write_model
from nemo_rl.models.families import family_of
from nemo_rl.models.fingerprint import fingerprint_of
from nemo_rl.models.forms import in_form
from nemo_rl.models.four_bit.settings import note_quantized_base
from nemo_rl.models.four_bit.tensors import FourBitTensor
from nemo_rl.models.huggingface import has_towers, is_tied, load_model_config, vocabulary_weights
from nemo_rl.models.lora import Lora
from nemo_rl.models.model_files import are_equal
from nemo_rl.models.names import places_after_a_move
from nemo_rl.models.origin import locate, unpinned
from nemo_rl.models.peft_adapter import PREFIX
from nemo_rl.models.peft_experts import peft_paths, to_peft
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weights import initial_weights, open_model, open_towers
from nemo_rl.models.whole_model import WholeModel
from nemo_rl.remote import is_url


def write_adapter(
    source: Path, weights: Weights, lora: Lora, folder: Path, *, final_folder: Path, dtype: torch.dtype, file_bytes: int
) -> None:
    """Write the adapter of the checkpoint whose policy is in `source`. `folder` will be renamed to `final_folder`.

    The adapter applies to the pretrained model on which the first LoRA stage began. If peft could not load that
    model, the last stage's base is written into the subfolder `base_model`, and the adapter applies to that.
    """
    # With a config.json, transformers would take the folder for a whole model.
    left_out = shutil.ignore_patterns(".*", "config.json")
    shutil.copytree(source / "huggingface", folder, ignore=left_out, dirs_exist_ok=True)
    recipe = lora.recipe
    config = recipe.config()
    pretrained = _pretrained_base(recipe)
    if pretrained and _vocab_size(load_model_config(pretrained, recipe.key)) > _vocab_size(config):
        pretrained = None  # peft grows a base's embeddings to fit an adapter, but never shrinks them
    if pretrained and load_model_config(pretrained, recipe.key).model_type != config.model_type:
        pretrained = None  # this is the classifier of a multimodal model that has one only for its language model

    changed: list[str] = []
    if pretrained:
        towers = open_towers(recipe.name, recipe.key) if has_towers(config) else {}
        whole = WholeModel(config, with_towers=bool(towers))
        adapted = whole.join(lora.freeze(weights), towers)
        if pretrained != recipe.name:
            changed = _changed_weights(adapted, whole, pretrained, recipe.key)
        _, merged_names = _merge_what_peft_refuses(adapted, whole.model)
        if any(isinstance(adapted[name], FourBitTensor) for name in [*changed, *merged_names]):
            pretrained = None  # peft cannot put a whole weight into a 4-bit layer

    if pretrained:
        _note_quantization(adapted, whole.model, folder)
        options = _base_options(pretrained)
        base_is_tied = is_tied(load_model_config(pretrained, recipe.key))
    else:
        base = frozen_adapter.merged(initial_weights(recipe), WholeModel(config, with_towers=False).trained)
        whole = write_model(source, base, folder / "base_model", dtype, file_bytes)
        trained = {name: weights[name] for name in lora.shapes}
        adapted = whole.join(lora.freeze(base | trained), {})
        options = {"base_model_name_or_path": str(final_folder.resolve() / "base_model")}
        base_is_tied = is_tied(config)

    # Beside the LoRA factors, the adapter holds whole tensors that replace the base's.
    replaced = {name for name in adapted if name.startswith("score.")}
    if lora.tokens:
        replaced.update(vocabulary_weights(whole.model))
    if pretrained:
        replaced.update(changed)
    if recipe.head == "scalar":
        options |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    else:
        options["task_type"] = "CAUSAL_LM"
        if base_is_tied and not is_tied(config):  # peft unties the head if it is a module to save
            head = vocabulary_weights(whole.model)[1]
            options["modules_to_save"] = [head.removesuffix(".weight")]
            replaced.add(head)

    adapted, merged_names = _merge_what_peft_refuses(adapted, whole.model)
    replaced.update(merged_names)
    ranks = _write_tensors(whole.model, adapted, replaced, lora.scaling, folder, dtype)
    _write_config(whole.model, ranks, lora, options, folder)


def _note_quantization(weights: Weights, model: Any, folder: Path) -> None:
    """Write how to quantise the pretrained model, if a stage did so while it loaded."""
    quantized = {name for name, weight in weights.items() if _before_quantizing(weight) is not weight}
    if quantized:
        layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)]
        note_quantized_base(folder, [layer for layer in layers if f"{layer}.weight" not in quantized])


def _before_quantizing(weight: LazyTensor) -> LazyTensor:
    """Return the weight that a stage quantised to get this one, or else this one."""
    return weight.source if isinstance(weight, FourBitTensor) and weight.source else weight


def _vocab_size(config: Any) -> int:
    return config.get_text_config().vocab_size


def _merge_what_peft_refuses(weights: Weights, model: Any) -> tuple[Weights, list[str]]:
    """Merge the factors of the layers that peft cannot adapt. Return all weights, and the names of the merged ones."""
    refused = family_of(model.config).refused_by_peft
    layers = [layer for layer in frozen_adapter.layers_in(weights) if layer.rpartition(".")[2] in refused]
    names = [BaseWeight.of(model, layer).name for layer in layers]
    factors = {name for layer in layers for name in frozen_adapter.factor_names(layer)}
    merged = frozen_adapter.merged(weights, model)
    others = {name: weight for name, weight in weights.items() if name not in factors}
    return others | {name: merged[name] for name in names}, names


def _write_tensors(
    model: Any, weights: Weights, replaced: set[str], scaling: float, folder: Path, dtype: torch.dtype
) -> dict[str, int]:
    """Write the LoRA factors and the `replaced` weights under peft's names. Return each adapted layer's rank."""
    ranks = {}
    tensors = {}
    paths = peft_paths(model, frozen_adapter.layers_in(weights))
    for layer, path in paths.items():
        a, b = (weights[name].whole() for name in frozen_adapter.factor_names(layer))
        ranks[layer] = a.shape[-2]
        if is_expert_layer(model, layer):
            a, b = to_peft(a, b)
        tensors[f"{path}.lora_A.weight"] = a
        tensors[f"{path}.lora_B.weight"] = b / scaling  # a frozen factor includes it, and peft will apply it again
    wrappers = Counter(BaseWeight.of(model, layer).name.rpartition(".")[0] for layer in ranks)
    for name in replaced:
        module, _, parameter = name.rpartition(".")
        tensors[f"{module}{'.base_layer' * wrappers[module]}.{parameter}"] = weights[name].whole()
    tensors = {PREFIX + name: tensor.to(dtype) for name, tensor in tensors.items()}
    save_tensors(tensors, folder / "adapter_model.safetensors")
    return ranks


def _pretrained_base(recipe: Recipe) -> str | None:
    """Return the name of the model below all the adapters, or None if only this library can load it."""
    if recipe.overrides.keys() - {"attn_implementation"}:  # an adapter cannot change its base's config
        return None
    name = recipe.name
    while base := locate(name).base:
        name = base
    if checkpoint := locate(name).checkpoint:
        earlier = Recipe.load(checkpoint / "policy")
        return _pretrained_base(earlier) if earlier.lora.rank else None
    return None if is_url(name) else name


def _base_options(name: str) -> dict[str, Any]:
    """Return the options by which peft finds a pretrained model."""
    origin = locate(name)
    if origin.on_hub:
        repository, _, commit = origin.on_hub.partition("@")
        return {"base_model_name_or_path": repository, "revision": commit}
    # The user's own folder is better than the run's copy, which goes when the run is deleted.
    original = Path(unpinned(name))
    if original.is_absolute():
        for folder in [original, *places_after_a_move(original, origin.folder)]:
            with suppress(OSError):  # it may be another user's
                if (folder / "config.json").exists() and fingerprint_of(str(folder)) == fingerprint_of(name):
                    return {"base_model_name_or_path": str(folder)}
    return {"base_model_name_or_path": origin.files}


def _changed_weights(adapted: Weights, whole: WholeModel, pretrained: str, key: str) -> list[str]:
    """Return the names of the weights that differ from the pretrained model's, apart from LoRA factors.

    An earlier stage may have added rows for new tokens, or trained a bias or a module to save.
    """
    towers = open_towers(pretrained, key)
    pretrained_model = WholeModel(in_form(load_model_config(pretrained, key), "text"), with_towers=bool(towers))
    before = pretrained_model.join(open_model(pretrained, key), towers)
    changed = []
    for name in whole.model.state_dict():
        if name not in adapted:
            continue
        if name not in before or not are_equal(_before_quantizing(adapted[name]), before[name]):
            changed.append(name)
    return changed


def _write_config(model: Any, ranks: dict[str, int], lora: Lora, options: dict[str, Any], folder: Path) -> None:
    """Write `adapter_config.json`. peft adapts a linear layer as a module, and experts' projections as parameters."""
    from peft import LoraConfig  # here, because importing peft takes a second

    modules = {layer: rank for layer, rank in ranks.items() if not is_expert_layer(model, layer)}
    parameters = {BaseWeight.of(model, layer).name: rank for layer, rank in ranks.items() if layer not in modules}
    config = LoraConfig(
        target_modules=sorted(modules),
        target_parameters=sorted(parameters) or None,
        lora_dropout=0.0 if parameters else lora.options.dropout,  # peft refuses dropout on a parameter
        fan_in_fan_out=any(BaseWeight.of(model, layer).is_transposed for layer in modules),
        **_rank_options(modules | parameters, lora),
        **options,
    )
    config.save_pretrained(folder)


def _rank_options(ranks: dict[str, int], lora: Lora) -> dict[str, Any]:
    """Return the options that give each layer its rank, and all layers the last stage's scaling."""

    def alpha(rank: int) -> float:
        return lora.options.alpha if rank == lora.options.rank else lora.scaling * rank

    if not ranks:
        raise UserError("peft refuses LoRA on all the layers that this run adapted. Export it without --adapter.")
    usual_rank, _ = Counter(ranks.values()).most_common(1)[0]
    # peft reads these keys as regular expressions that may match the end of a longer name.
    other_ranks = {f"^{re.escape(layer)}": rank for layer, rank in ranks.items() if rank != usual_rank}
    return {
        "r": usual_rank,
        "lora_alpha": alpha(usual_rank),
        "rank_pattern": other_ranks,
        "alpha_pattern": {pattern: alpha(rank) for pattern, rank in other_ranks.items()},
    }

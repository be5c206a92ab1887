"""Writing the adapters of one or more LoRA stages as one adapter in peft's format."""

import re
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from nemo_rl.checkpoint.shards import Weights
from nemo_rl.models import frozen_adapter
from nemo_rl.models.copies import fingerprint_of
from nemo_rl.models.export_model import save_tensors, write_model
from nemo_rl.models.huggingface import is_tied, load_model_config, vocabulary_weights
from nemo_rl.models.lora import Lora
from nemo_rl.models.model_files import are_equal
from nemo_rl.models.names import places_after_a_move
from nemo_rl.models.origin import locate, unpinned
from nemo_rl.models.peft_adapter import PREFIX
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weights import initial_weights, open_model, open_untrained
from nemo_rl.models.whole_model import WholeModel
from nemo_rl.remote import is_url


def write_adapter(
    source: Path, weights: Weights, lora: Lora, folder: Path, *, final_folder: Path, dtype: torch.dtype, file_bytes: int
) -> None:
    """Write the adapter of the checkpoint whose policy is in `source`. `folder` will be renamed to `final_folder`.

    It is for the pretrained model on which the first LoRA stage began. Where peft has no such model to load, the last
    stage's base is written into `base_model`.
    """
    # With a config.json, transformers would take the folder for a whole model.
    left_out = shutil.ignore_patterns(".*", "config.json")
    shutil.copytree(source / "huggingface", folder, ignore=left_out, dirs_exist_ok=True)
    recipe = lora.recipe
    config = recipe.config()
    root = _pretrained_base(recipe)
    if root and load_model_config(root, recipe.key).get_text_config().vocab_size > config.get_text_config().vocab_size:
        root = None  # peft grows a base's embeddings to fit an adapter, but never cuts them
    if root:
        towers = open_untrained(recipe.name, recipe.key).towers
        whole = WholeModel(config, with_towers=bool(towers))
        adapted = whole.join(lora.freeze(weights), towers if whole.has_towers else {})
        options = _reference_to(root)
        base_is_tied = is_tied(load_model_config(root, recipe.key))
    else:
        merged = frozen_adapter.merged(initial_weights(recipe), WholeModel(config, with_towers=False).trained)
        whole = write_model(source, merged, folder / "base_model", dtype, file_bytes)
        adapted = whole.join(lora.freeze(merged | {name: weights[name] for name in lora.shapes}), {})
        options = {"base_model_name_or_path": str(final_folder.resolve() / "base_model")}
        base_is_tied = is_tied(config)

    replaced = {name for name in adapted if name.startswith("score.")}
    if lora.tokens:
        replaced.update(vocabulary_weights(whole.model))
    if root and root != recipe.name:
        replaced.update(_changed_weights(adapted, whole, root, recipe.key))
    if recipe.head == "scalar":
        options |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    else:
        options["task_type"] = "CAUSAL_LM"
        if base_is_tied and not is_tied(config):  # a module to save gets a weight of its own
            head = vocabulary_weights(whole.model)[1]
            options["modules_to_save"] = [head.removesuffix(".weight")]
            replaced.add(head)

    scaling = lora.scaling
    tensors = {}
    ranks = {}
    for layer, _ in whole.model.named_modules():
        a, b = frozen_adapter.factor_names(layer)
        if a in adapted:
            ranks[layer] = adapted[a].shape[0]
            tensors[f"{layer}.lora_A.weight"] = adapted[a].whole()
            tensors[f"{layer}.lora_B.weight"] = adapted[b].whole() / scaling  # which peft applies again
    for name in replaced:
        layer, _, kind = name.rpartition(".")
        tensors[f"{layer}.base_layer.{kind}" if layer in ranks else name] = adapted[name].whole()
    tensors = {PREFIX + name: tensor.to(dtype) for name, tensor in tensors.items()}
    save_tensors(tensors, folder / "adapter_model.safetensors")
    lora.peft_config(**options, **_rank_options(ranks, lora)).save_pretrained(folder)


def _pretrained_base(recipe: Recipe) -> str | None:
    """Return the model below all the adapters, unless it is one that only this library can load."""
    if recipe.overrides.keys() - {"attn_implementation"}:  # an adapter cannot change its base's config
        return None
    name = recipe.name
    while base := locate(name).base:
        name = base
    if checkpoint := locate(name).checkpoint:
        earlier = Recipe.load(checkpoint / "policy")
        return _pretrained_base(earlier) if earlier.lora.rank else None
    return None if is_url(name) else name


def _reference_to(name: str) -> dict[str, Any]:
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


def _changed_weights(adapted: Weights, whole: WholeModel, root: str, key: str) -> list[str]:
    """Return the weights that earlier stages changed beyond their factors: new tokens' rows, a saved module, a bias."""
    towers = open_untrained(root, key).towers
    pretrained = WholeModel(load_model_config(root, key), with_towers=bool(towers))
    before = pretrained.join(open_model(root, key), towers)
    return [
        name
        for name in whole.model.state_dict()
        if name in adapted and not (name in before and are_equal(adapted[name], before[name]))
    ]


def _rank_options(ranks: dict[str, int], lora: Lora) -> dict[str, Any]:
    """Return the options that give each layer its rank, and all layers the last stage's scaling."""

    def alpha(rank: int) -> float:
        return lora.options.alpha if rank == lora.options.rank else lora.scaling * rank

    usual = Counter(ranks.values()).most_common(1)[0][0]
    # peft reads these keys as regular expressions that may match the end of a longer name.
    others = {f"^{re.escape(layer)}": rank for layer, rank in ranks.items() if rank != usual}
    return {
        "target_modules": sorted(ranks),
        "r": usual,
        "lora_alpha": alpha(usual),
        "rank_pattern": others,
        "alpha_pattern": {pattern: alpha(rank) for pattern, rank in others.items()},
    }

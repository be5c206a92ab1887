"""Which rule updates which weight, and in what precision its state is stored."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from nemo_rl.distributed.slot import Slot
from nemo_rl.models.adapted_layers import BaseWeight, expert_layers
from nemo_rl.models.adapted_linear import linear_layers
from nemo_rl.models.huggingface import shapes_of, skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.policy.interface import ModelSpec, Part, Updater, UpdateRule
from nemo_rl.models.policy.update_rules.adamw import AdamW
from nemo_rl.models.policy.update_rules.muon import Muon
from nemo_rl.models.precision import compute_dtype

# The names that transformers' `Trainer` keeps from weight decay. It also keeps every `nn.LayerNorm` from it.
_NORM_OR_BIAS = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def moment_dtype(dtype: torch.dtype, *, is_adapter: bool) -> torch.dtype:
    """Return the dtype of the moments of a model that computes in `dtype`. An adapter's are too few to matter."""
    if dtype == torch.float32 or is_adapter:
        return torch.float32
    return torch.bfloat16


def splits_masters(spec: ModelSpec, dtype: torch.dtype) -> bool:
    """Return whether master weights that are not sharded are stored as a `SplitMaster`.

    An adapter's are not, because the engines are sent its factors in fp32. Neither are those of a user's backend,
    which may read and change a part's `tensor` and its `grad` as in any other precision and layout.
    """
    return dtype == torch.bfloat16 and not spec.recipe.lora.rank and spec.backend is None


def hidden_matrices(spec: ModelSpec, model: Any, lora: Lora | None) -> dict[str, tuple[int, ...]]:
    """Return the full shapes of the trained matrices of linear layers and experts, or of their LoRA factors.

    `model` is the transformers model, before a backend has split it. Plain AdamW has no use for them, and gets none.
    """
    if not spec.optimizer or spec.optimizer.name == "adamw":
        return {}
    if lora:
        names = [f"{layer}.lora_{factor}.weight" for layer in lora.targets for factor in "AB"]
        shapes = lora.shapes
    else:
        names = [BaseWeight.of(model, layer).name for layer in [*linear_layers(model), *expert_layers(model)]]
        shapes = shapes_of(model)
    # A weight that several layers share has a shape only under its first name.
    return {name: shapes[name] for name in names if name in shapes and spec.trains(name, shapes)}


def build_updater(spec: ModelSpec, slot: Slot, parts: Sequence[Part], matrices: dict[str, tuple[int, ...]]) -> Updater:
    """Return the rules that update a rank's trained parts. `matrices` is the result of `hidden_matrices`.

    8-bit AdamW and Muon take the hidden matrices alone. Muon is not made for the other weights. In 8 bits, the moments
    of the embedding's rare tokens would be lost beside those of their neighbours.
    """
    optimizer = spec.optimizer
    if optimizer is None:
        return Updater([])
    dtype = compute_dtype(spec.precision, slot.device)
    stored_as = moment_dtype(dtype, is_adapter=bool(spec.recipe.lora.rank))
    trained = [part for part in parts if part.trained]
    rules: list[UpdateRule] = []
    if optimizer.weight_decay and not optimizer.decay_norms_and_biases:
        undecayed, trained = _divide(trained, _norms_and_biases(skeleton(spec.recipe.config())))
        rules.append(AdamW(undecayed, replace(optimizer, weight_decay=0.0), stored_as))
    if optimizer.name == "adamw":
        return Updater([*rules, AdamW(trained, optimizer, stored_as)])

    hidden, others = _divide(trained, set(matrices))
    rules.append(AdamW(others, optimizer, stored_as))
    if optimizer.name == "muon":
        # fp16 cannot hold the squares of small gradients.
        muon_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        muon = Muon(hidden, matrices, optimizer, moment_dtype=stored_as, dtype=muon_dtype, slot=slot)
        return Updater([*rules, muon])

    from nemo_rl.models.policy.update_rules.adamw_8bit import AdamW8bit

    return Updater([*rules, AdamW8bit(hidden, optimizer)])


def _norms_and_biases(model: nn.Module) -> set[str]:
    """Return the names of a transformers model's norms' weights and of its biases."""
    names = set()
    for name, _ in model.named_parameters(remove_duplicate=False):
        layer = model.get_submodule(name.rpartition(".")[0])
        if isinstance(layer, nn.LayerNorm) or _NORM_OR_BIAS.search(name):
            names.add(name)
    return names


def _divide(parts: Sequence[Part], weights: set[str]) -> tuple[list[Part], list[Part]]:
    """Return the parts of the named weights, and then the others."""
    named = []
    others = []
    for part in parts:
        names = {shard.name for shard in part.cut(part.tensor)}
        if names & weights:
            assert names <= weights, f"one tensor joins {names}, which take different rules"
            named.append(part)
        else:
            others.append(part)
    return named, others

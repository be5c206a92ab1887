"""Finding the layers that `lora.target_modules` and `lora.exclude_modules` name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.adapted_layers import expert_layers
from nemo_rl.models.adapted_linear import linear_layers
from nemo_rl.models.experts.stacked import ADAPTER_SUFFIX
from nemo_rl.models.modalities import unused_towers
from nemo_rl.models.recipe import Recipe

_FUSED = "gate_up_proj"
_HALVES = ("gate_proj", "up_proj")  # as most models' files and most LoRA configs name them


def find_targets(model: Any, recipe: Recipe) -> list[str]:
    """Return the names of the layers to adapt.

    The experts' `gate_up_proj` has one adapter for both of its halves. It is adapted if both are named, as in peft,
    and left out if either is excluded.
    """
    names = _names_for_users(model, recipe)
    halves = {
        layer: {own[0].removesuffix(_FUSED) + half for half in _HALVES}
        for layer, own in names.items()
        if layer.endswith(f".{_FUSED}{ADAPTER_SUFFIX}")
    }
    known = [name for layer, own in names.items() for name in (*own, *sorted(halves.get(layer, ())))]
    section = f"{recipe.section}.lora"
    included = _matching_names(known, recipe.lora.target_modules, f"{section}.target_modules")
    excluded = _matching_names(known, recipe.lora.exclude_modules, f"{section}.exclude_modules")

    targets = []
    for layer, own in names.items():
        if excluded.intersection(own) or excluded.intersection(halves.get(layer, ())):
            continue
        if included.intersection(own) or (layer in halves and halves[layer] <= included):
            targets.append(layer)
    _refuse_a_lone_half(included, halves, targets, section)
    if not targets:
        raise UserError(f"{section}.exclude_modules leaves no layer to adapt")
    return sorted(targets)


def _refuse_a_lone_half(named: set[str], halves: dict[str, set[str]], targets: list[str], section: str) -> None:
    """Refuse `gate_proj` or `up_proj` without the other, unless it adapts a dense layer or a shared expert."""
    adapted_kinds = {layer.rpartition(".")[2] for layer in targets}
    for layer, own in halves.items():
        kinds = {name.rpartition(".")[2] for name in own & named}
        if len(kinds) == 1 and layer not in targets and not kinds & adapted_kinds:
            raise UserError(
                f"{section}.target_modules: {kinds.pop()} is half of the experts' {_FUSED}, which has one adapter. "
                "Name both gate_proj and up_proj, or neither."
            )


def _names_for_users(model: Any, recipe: Recipe) -> dict[str, tuple[str, ...]]:
    """Return the names of each layer that can be adapted. A projection of experts also goes by its module's name."""
    names: dict[str, tuple[str, ...]] = {layer: (layer,) for layer in linear_layers(model)}
    if recipe.lora_reaches_experts:
        for layer in expert_layers(model):
            names[layer] = (layer.removesuffix(ADAPTER_SUFFIX), layer.rpartition(".")[0])
    without_input = tuple(f"{path}." for path in unused_towers(model.config))
    return {layer: own for layer, own in names.items() if not layer.startswith(without_input)}


def _matching_names(names: list[str], patterns: str | Sequence[str] | None, key: str) -> set[str]:
    """Return the names that end in one of the patterns. Each must match a name, which peft does not check."""
    if not patterns:
        return set()
    if isinstance(patterns, str):
        patterns = patterns.split(",")
    found = set()
    for pattern in patterns:
        if pattern == "all-linear":
            matches = names
        else:
            matches = [name for name in names if fnmatchcase(f".{name}", f"*.{pattern.strip()}")]
        if not matches:
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise UserError(f"{key}: {pattern!r} matches none of the body's linear layers: {kinds}")
        found.update(matches)
    return found

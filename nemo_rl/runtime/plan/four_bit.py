"""Deciding whether a model that is in 4 bits already is held so."""

from dataclasses import replace

from nemo_rl.models.four_bit.settings import starts_in_four_bits
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.layout import why_no_four_bits


def keeping_four_bits(role: str, spec: ModelSpec, *, is_evaluation: bool) -> ModelSpec:
    """Return a role's spec with its model kept in 4 bits, if it starts so and its weights never change.

    Any other role holds the dequantised weights. Those are the same values, so this decides only the memory.
    """
    recipe = spec.recipe
    is_fixed = is_evaluation or role in ("teacher", "reward") or bool(recipe.lora.rank)
    keeps = is_fixed and not spec.backend and starts_in_four_bits(recipe) and not why_no_four_bits(spec, "policy")
    return replace(spec, recipe=replace(recipe, keeps_4bit=keeps))

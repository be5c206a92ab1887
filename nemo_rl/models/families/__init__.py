"""All that is particular to a family of models, as data. To add a family, add a `Family` to one of these files."""

from collections.abc import Callable
from typing import Any

from nemo_rl.models.families import gemma, hybrids, llama, mixtures, qwen
from nemo_rl.models.families.family import Family

FAMILIES = [*llama.FAMILIES, *qwen.FAMILIES, *gemma.FAMILIES, *hybrids.FAMILIES, *mixtures.FAMILIES]

_BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}


def family_of(config: Any) -> Family:
    """Return the family of a transformers config. A model of no listed family is taken for a plain transformer."""
    return _BY_MODEL_TYPE.get(config.model_type) or Family(config.model_type, (config.model_type,))


def is_listed(config: Any) -> bool:
    """Return whether the model is of a family that the tests compare with transformers."""
    return config.model_type in _BY_MODEL_TYPE


def add_engine_settings(config: Any) -> None:
    """Add to a config what vLLM and SGLang need in order to compute the same as transformers does."""
    text = config.get_text_config()
    text.update(family_of(text).engine_settings(text))


def families_with(feature: Callable[[Family], Any]) -> str:
    """List the families that have a feature, for a message."""
    return ", ".join(family.name for family in FAMILIES if feature(family))

"""What can be known of a model's 4-bit layers from configs alone, and the note of them in an exported adapter.

peft's format cannot say that an adapter was trained on a base that was quantised while it loaded. So such an adapter
has one more file, with the arguments of the `BitsAndBytesConfig` that gives that base.
"""

import json
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.four_bit.files import is_four_bit
from nemo_rl.models.four_bit.layers import quantizable_layers
from nemo_rl.models.four_bit.tensors import NF4
from nemo_rl.models.huggingface import stored_config
from nemo_rl.models.origin import loading, locate
from nemo_rl.models.quantized import quantization_of
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.remote_code import trusting

_FILE = "quantization_config.json"
# Which of these hold the language model depends on a multimodal model's form, and on transformers' release.
_WRAPPERS = ("model", "language_model", "text_model")
_ARGUMENTS = {"load_in_4bit": True, "bnb_4bit_quant_type": NF4.quant_type, "bnb_4bit_use_double_quant": False}


def note_quantized_base(folder: Path, unquantized_layers: list[str]) -> None:
    """Record in an adapter's folder that its base must be quantised, apart from these linear layers."""
    arguments = _ARGUMENTS | {"llm_int8_skip_modules": unquantized_layers}
    (folder / _FILE).write_text(json.dumps(arguments, indent=2), encoding="utf-8")


def has_quantized_base(folder: str) -> bool:
    """Return whether the adapter in a folder applies to its base in NF4."""
    path = Path(folder, _FILE)
    if not path.exists():
        return False
    arguments = json.loads(path.read_bytes())
    if any(arguments.get(name) != value for name, value in _ARGUMENTS.items()):
        raise UserError(f"{path} must have {json.dumps(_ARGUMENTS)}, the only way in which a base can be quantised")
    return True


def starts_in_four_bits(recipe: Recipe) -> bool:
    """Return whether a recipe's model is in 4 bits before this run: in its files, or from an earlier QLoRA stage."""
    return _stored_settings(recipe) is not None


def expected_layers(recipe: Recipe, model: Any) -> list[Any]:
    """Return the layers that a run will hold in 4 bits, as far as configs tell. The run itself goes by the files."""
    if not recipe.holds_4bit:
        return []
    settings = _stored_settings(recipe) or {}
    skipped = [_plain_path(name) for name in settings.get("llm_int8_skip_modules") or []]
    layers = []
    for name, layer in quantizable_layers(model).items():
        path = _plain_path(name)
        if not any(module in path for module in skipped):
            layers.append(layer)
    return layers


def _plain_path(module: str) -> str:
    """Return a module's name without any wrappers, and with a dot at each end so that only whole parts match."""
    parts = [part for part in module.split(".") if part not in _WRAPPERS]
    return ".".join(["", *parts, ""])


def _stored_settings(recipe: Recipe) -> dict[str, Any] | None:
    with trusting(recipe.trust_remote_code), loading(recipe.key, recipe.name):
        return _settings_of(recipe.name)


def _settings_of(name: str) -> dict[str, Any] | None:
    """Return the `quantization_config` of a model that is in 4 bits, or None for any other."""
    origin = locate(name)
    if origin.checkpoint:
        earlier = Recipe.load(origin.checkpoint / "policy")
        return (_settings_of(earlier.name) or _ARGUMENTS) if earlier.holds_4bit else None
    if origin.base:
        return _ARGUMENTS if has_quantized_base(origin.files) else _settings_of(origin.base)
    settings = quantization_of(stored_config(origin.files))
    return settings if is_four_bit(settings) else None

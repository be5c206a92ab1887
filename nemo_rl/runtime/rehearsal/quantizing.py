"""Rewriting a shrunken model's weights in FP8, MXFP4 or 4 bits, as a quantised checkpoint is published."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from nemo_rl.models.export_model import save_tensors
from nemo_rl.models.four_bit.files import is_four_bit
from nemo_rl.models.four_bit.tensors import require_bitsandbytes

_PROJECTION = re.compile(r"\.layers\.\d+\..*_proj\w*\.weight$")
_FP8_LARGEST = 448.0
_MXFP4_WEIGHT = re.compile(r"\.experts\.(gate_up|down)_proj$")
_MXFP4_GROUP = 32  # values that share an exponent
_FP4_VALUES = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])  # by their codes. The fourth bit is the sign


def can_quantize(settings: dict[str, Any], text_config: Any) -> bool:
    """Return whether `quantize` can write files for this `quantization_config`."""
    if settings["quant_method"] == "mxfp4":
        return text_config.hidden_size % _MXFP4_GROUP == 0
    return settings["quant_method"] == "fp8" or is_four_bit(settings)


def quantize(folder: Path, settings: dict[str, Any], unquantized: Path) -> None:
    """Quantise the model in `folder`, and write a model with the rounded values as plain weights to `unquantized`."""
    stored = {}
    rounded = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if settings["quant_method"] == "mxfp4" and _MXFP4_WEIGHT.search(name):
            stored[f"{name}_blocks"], stored[f"{name}_scales"], rounded[name] = _as_mxfp4(weight.float())
        elif is_four_bit(settings) and _PROJECTION.search(name) and weight.dim() == 2:
            parts, rounded[name] = as_four_bits(weight.float(), settings)
            stored |= {name + suffix: part for suffix, part in parts.items()}
        elif settings["quant_method"] == "fp8" and _PROJECTION.search(name) and weight.dim() == 2:
            block = settings.get("weight_block_size") or weight.shape
            stored[name], stored[f"{name}_scale_inv"], rounded[name] = _as_fp8(weight.float(), *block)
        else:
            stored[name] = weight.clone()  # the loaded tensor is a view of the file, which is about to be replaced
            rounded[name] = stored[name]

    shutil.copytree(folder, unquantized, ignore=shutil.ignore_patterns("*.safetensors"))
    save_tensors(rounded, unquantized / "model.safetensors")
    save_tensors(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}), encoding="utf-8")


def as_four_bits(matrix: Tensor, settings: dict[str, Any]) -> tuple[dict[str, Tensor], Tensor]:
    """Return the tensors that bitsandbytes saves for a matrix, by the ends of their names, and its rounded values."""
    require_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(
        matrix.contiguous(),
        quant_type=settings.get("bnb_4bit_quant_type", "fp4"),
        compress_statistics=settings.get("bnb_4bit_use_double_quant", False),
    )
    parts = {f".{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    return parts | {"": codes}, dequantize_4bit(codes, state)


def _as_fp8(weight: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a matrix in FP8, a scale for each of its blocks of this size, and the values that the two stand for."""
    scales = F.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / _FP8_LARGEST
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: weight.shape[0], : weight.shape[1]]
    quantized = (weight / spread).to(torch.float8_e4m3fn)
    return quantized, scales, quantized.float() * spread


def _as_mxfp4(experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return experts of shape [experts, inputs, outputs] as packed codes, exponents, and the values of the two."""
    groups = experts.transpose(1, 2).unflatten(2, (-1, _MXFP4_GROUP))
    exponents = (groups.abs().amax(-1, keepdim=True) / _FP4_VALUES[-1]).log2().ceil()
    scaled = groups / exponents.exp2()
    codes = (scaled.abs()[..., None] - _FP4_VALUES).abs().argmin(-1)
    values = _FP4_VALUES[codes] * scaled.sign() * exponents.exp2()
    codes = torch.where(scaled < 0, codes + 8, codes)
    packed = codes[..., 0::2] + 16 * codes[..., 1::2]
    return packed.to(torch.uint8), (exponents[..., 0] + 127).to(torch.uint8), values.flatten(2).transpose(1, 2)

"""Reading quantised files as the ordinary weights that they stand for, which are what is trained and exported."""

import math
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nemo_rl.checkpoint.shards import Box, LazyTensor, Weights, box_at
from nemo_rl.errors import UserError
from nemo_rl.models.four_bit.files import is_four_bit, with_four_bit_tensors
from nemo_rl.models.model_files import dtype_of

_METHODS = ("fp8", "fbgemm_fp8", "mxfp4")
_UNPACKED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "dense")  # of compressed-tensors
# These serve only to round activations and the KV cache, which we leave unrounded.
_ACTIVATION_SCALE = re.compile(r"[._](input_scale|input_scale_ub|activation_scale)$|\.[kvq]_scale$")


def quantization_of(config: Any) -> dict[str, Any]:
    """Return the `quantization_config` of a config as it is stored, which is empty for an ordinary model."""
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            return dict(settings)
    return {}


def remove_quantization(config: Any) -> None:
    """Make a config describe the dequantised model, or refuse a method that `dequantized` cannot undo."""
    settings = quantization_of(config)
    method = settings.get("quant_method", "bitsandbytes")  # the oldest configs of bitsandbytes name no method
    is_readable = method in _METHODS or is_four_bit(settings)
    if method == "compressed-tensors":
        is_readable = settings.get("format") in _UNPACKED_FORMATS and not settings.get("transform_config")
        method = f"{method} ({settings.get('format')})"
    if method == "modelopt":  # as in Nemotron's FP8 checkpoints
        is_readable = settings.get("quant_algo") == "FP8"
        method = f"{method} ({settings.get('quant_algo')})"
    if settings and not is_readable:
        raise UserError(
            f"the model's quantization_config says {method}, and only FP8, MXFP4, bitsandbytes' 4-bit weights and "
            "compressed-tensors' 8-bit weights can be read. Name the unquantised model that it was made from."
        )
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def dequantized(stored: Weights, settings: dict[str, Any]) -> Weights:
    """Replace each quantised tensor and its scales by one tensor in fp32."""
    if not settings:
        return stored
    if is_four_bit(settings):
        return _with_scales_for_all(with_four_bit_tensors(stored))
    tensors = {name: tensor for name, tensor in stored.items() if not _ACTIVATION_SCALE.search(name)}
    for name, tensor in stored.items():
        scale_names = [name + suffix for suffix in ("_scale_inv", "_scale") if name + suffix in stored]
        stem = name.removesuffix("_blocks")
        if scale_names:  # FP8 or 8-bit integers
            scales = tensors.pop(scale_names[0])
            blocks = _block_sizes(name, tensor.shape, scales.shape, settings)
            tensors[name] = LazyTensor(tensor.shape, partial(_read_scaled, tensor, scales, blocks))
        elif name.endswith("_blocks") and f"{stem}_scales" in stored:  # MXFP4, which has two values in each byte
            del tensors[name]
            scales = tensors.pop(f"{stem}_scales")
            experts, outputs, groups, bytes_per_group = tensor.shape
            inputs = groups * bytes_per_group * 2
            tensors[stem] = LazyTensor((experts, inputs, outputs), partial(_read_mxfp4, tensor, scales))
        elif name.endswith(("weight", "_proj")) and dtype_of(tensor).itemsize == 1:
            raise UserError(f"the model's files have no scales for the quantised {name}")
    return tensors


def _with_scales_for_all(tensors: Weights) -> Weights:
    """Refuse 4-bit codes that came without the state that describes them."""
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.shape[1:] == (1,) and dtype_of(tensor) == torch.uint8:
            raise UserError(f"the model's files have no quant_state for the quantised {name}")
    return tensors


def _block_sizes(name: str, shape: tuple[int, ...], grid: tuple[int, ...], settings: dict[str, Any]) -> list[int]:
    """Return how many values share a scale along each dimension. `grid` is the shape of the scales.

    One scale may serve a block, a row or the whole tensor.
    """
    grid = grid + (1,) * (len(shape) - len(grid))
    stated = [settings.get("weight_block_size")]
    for group in (settings.get("config_groups") or {}).values():
        weight_settings = group.get("weights") or {}
        stated.append(weight_settings.get("block_structure"))
    # A stated size comes first, because the last block of a dimension may be cut short.
    candidates = [[1] * (len(shape) - 2) + list(sizes) for sizes in stated if sizes]
    candidates.append([max(1, length // count) for length, count in zip(shape, grid, strict=False)])
    for sizes in candidates:
        block_counts = tuple(math.ceil(length / size) for length, size in zip(shape, sizes, strict=False))
        if block_counts == grid:
            return sizes
    raise UserError(f"the scales of {name} have the shape {list(grid)}, which does not fit its {list(shape)}")


def _read_scaled(tensor: LazyTensor, scales: LazyTensor, blocks: list[int], box: Box) -> Tensor:
    """Read one box of a quantised tensor, with each value multiplied by its block's scale."""
    factors = scales.whole()
    if factors.dtype == torch.uint8:  # MXFP8 stores only a biased exponent
        factors = (factors.float() - 127).exp2()
    factors = factors.float().reshape(scales.shape + (1,) * (len(box) - len(scales.shape)))
    for dim, (span, size) in enumerate(zip(box, blocks, strict=True)):
        factors = factors.index_select(dim, torch.arange(span.start, span.stop) // size)
    return tensor.read(box).float() * factors


def _read_mxfp4(blocks: LazyTensor, scales: LazyTensor, box: Box) -> Tensor:
    """Read one box of an MXFP4 tensor of experts.

    The files hold [experts, outputs, packed inputs], and the model holds [experts, inputs, outputs].
    """
    experts, inputs, outputs = box
    packed = blocks.read((experts, outputs, *box_at([0, 0], blocks.shape[2:])))
    exponents = scales.read((experts, outputs, slice(0, scales.shape[2])))
    return convert_moe_packed_tensors(packed, exponents, dtype=torch.float32)[:, inputs]

"""Reading the files of a model that was saved in bitsandbytes' 4 bits.

Beside the codes in `NAME`, they hold the scales in `NAME.absmax`, and the matrix's shape and format as JSON in
`NAME.quant_state.bitsandbytes__nf4` or `__fp4`. With double quantisation, the scales are themselves in 8 bits.
"""

import json
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_rl.checkpoint.shards import LazyTensor, Weights
from nemo_rl.errors import UserError
from nemo_rl.models.four_bit.tensors import Format, FourBitTensor, in_blocks, operators
from nemo_rl.models.model_files import dtype_of

_STATE = ".quant_state.bitsandbytes__"


def is_four_bit(settings: dict[str, Any]) -> bool:
    """Return whether a `quantization_config` is that of bitsandbytes' 4 bits."""
    is_bitsandbytes = settings.get("quant_method", "bitsandbytes") == "bitsandbytes"
    return is_bitsandbytes and bool(settings.get("load_in_4bit") or settings.get("_load_in_4bit"))


def with_four_bit_tensors(stored: Weights) -> Weights:
    """Replace the several tensors of each quantised matrix by one. The files say which matrices those are."""
    tensors = dict(stored)
    for key in stored:
        name, is_state, _ = key.partition(_STATE)
        if not is_state:
            continue
        try:
            state = json.loads(bytes(tensors.pop(key).whole().tolist()))
            tensors[name] = _take_matrix(name, state, tensors)
        except KeyError as error:
            raise UserError(f"the model's files have no {error.args[0]} for the quantised {name}") from error
    return tensors


def _take_matrix(name: str, state: dict[str, Any], tensors: Weights) -> FourBitTensor:
    """Return a matrix, and remove its parts from `tensors`."""
    format = Format(state["quant_type"], state["blocksize"])
    shape = tuple(state["shape"])
    packed = tensors.pop(name)
    scales = tensors.pop(f"{name}.absmax")
    tensors.pop(f"{name}.quant_map", None)  # the 16 levels, which bitsandbytes too takes from the type

    blocks, _ = format.codes_shape(math.prod(shape))
    has_all_codes = math.prod(packed.shape) * dtype_of(packed).itemsize >= math.prod(shape) / 2
    if len(shape) != 2 or scales.shape != (blocks,) or not has_all_codes:
        raise UserError(f"the codes and scales of {name} are not those of a matrix of the shape {list(shape)}")

    if "nested_offset" in state:
        factors = tensors.pop(f"{name}.nested_absmax")
        levels = tensors.pop(f"{name}.nested_quant_map")
        read_scales = partial(_read_nested_scales, scales, factors, levels, state)
    else:
        read_scales = partial(_read_scales, scales)
    return FourBitTensor.from_blocks(shape, format, partial(_read_codes, packed, format), read_scales)


def _read_codes(packed: LazyTensor, format: Format, blocks: slice) -> Tensor:
    # `bnb_4bit_quant_storage` may have stored the bytes as numbers of any type.
    codes = packed.whole().reshape(-1).view(torch.uint8)
    width = format.block_size // 2
    return in_blocks(codes[blocks.start * width : blocks.stop * width], width)


def _read_scales(scales: LazyTensor, blocks: slice) -> Tensor:
    return scales.read((blocks,)).float()


def _read_nested_scales(
    scales: LazyTensor, factors: LazyTensor, levels: LazyTensor, state: dict[str, Any], blocks: slice
) -> Tensor:
    """Read scales that are in 8 bits. The result is what bitsandbytes computes from them before every product."""
    centred = operators().dequantize_blockwise.default(
        scales.whole(), factors.whole().float(), levels.whole().float(), state["nested_blocksize"], torch.float32
    )
    return centred[blocks] + state["nested_offset"]

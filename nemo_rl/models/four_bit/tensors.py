"""A matrix in 4 bits: its values in row order, cut into blocks that each have one scale.

A value is a 4-bit code for one of 16 levels, times its block's scale. `codes` holds two in each byte, as
[blocks, block size / 2], with the last block padded. `scales` is [blocks], in fp32.
"""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.checkpoint.shards import Box, LazyTensor
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install

_VALUES_PER_CALL = 1 << 18  # quantising makes several copies in fp32, which at this size stay in the CPU's cache


class Format(NamedTuple):
    """How a matrix is quantised."""

    quant_type: str  # "nf4" or "fp4"
    block_size: int

    @property
    def bytes_per_value(self) -> float:
        return 0.5 + 4 / self.block_size

    def codes_shape(self, values: int) -> tuple[int, int]:
        """Return the shape of the codes of a matrix with so many values."""
        return math.ceil(values / self.block_size), self.block_size // 2


NF4 = Format("nf4", 64)  # what `lora.load_in_4bit` quantises to


def require_bitsandbytes() -> None:
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError(f"4-bit weights need bitsandbytes, which is not installed. {how_to_install('bitsandbytes')}")


@cache
def operators() -> Any:
    """Return bitsandbytes' operators, which importing it registers with torch."""
    require_bitsandbytes()
    importlib.import_module("bitsandbytes")
    return torch.ops.bitsandbytes


def dequantize(codes: Tensor, scales: Tensor, quant_type: str, dtype: torch.dtype) -> Tensor:
    """Return the values of some blocks as a vector, with any padding at its end."""
    block_size = 2 * codes.shape[1]
    shape = (len(codes), block_size)
    return operators().dequantize_4bit.default(codes, scales, block_size, quant_type, shape, dtype).view(-1)


@dataclass(frozen=True)
class FourBitTensor(LazyTensor):
    """A lazy matrix in 4 bits. `read` gives the values that it stands for, in fp32, so it serves as any other weight.

    Attributes:
        codes: The codes of the matrix as [outputs, inputs], also for a layer that stores its transpose.
        scales: The scale of each block.
        source: The weight that it is quantised from, or None if the model's files hold it in 4 bits.
    """

    format: Format
    codes: LazyTensor
    scales: LazyTensor
    source: LazyTensor | None = None

    @classmethod
    def from_blocks(
        cls,
        shape: tuple[int, ...],
        format: Format,
        read_codes: Callable[[slice], Tensor],
        read_scales: Callable[[slice], Tensor],
        source: LazyTensor | None = None,
    ) -> "FourBitTensor":
        """Make a matrix from two functions that read a range of its blocks."""
        codes_shape = format.codes_shape(math.prod(shape))
        codes = LazyTensor(codes_shape, lambda box: read_codes(box[0])[:, box[1]])
        scales = LazyTensor(codes_shape[:1], lambda box: read_scales(box[0]))
        read = partial(_read_dequantized, format, read_codes, read_scales, shape[1])
        return cls(shape, read, format, codes, scales, source)

    def transposed(self) -> "FourBitTensor":
        """Return the same codes as a weight of shape [inputs, outputs], which is how GPT-2's layers hold theirs."""
        matrix = _transposed(self)
        return FourBitTensor(matrix.shape, matrix.read, self.format, self.codes, self.scales, self.source)


def quantized(weight: LazyTensor, *, is_transposed: bool) -> FourBitTensor:
    """Return a weight in NF4. A part of it is quantised when it is read.

    That always happens on the CPU and from the values in the files, so every layout, device and precision gets the
    same codes, and so does an export.
    """
    matrix = _transposed(weight) if is_transposed else weight
    read_codes = partial(_quantize_blocks, matrix)
    read_scales = partial(_largest_magnitudes, matrix)
    result = FourBitTensor.from_blocks(matrix.shape, NF4, read_codes, read_scales, source=weight)
    return result.transposed() if is_transposed else result


def in_blocks(vector: Tensor, width: int) -> Tensor:
    """Return a vector as rows of this width, with the last one padded."""
    if padding := -len(vector) % width:
        vector = F.pad(vector, (0, padding))
    return vector.reshape(-1, width)


def _quantize_blocks(matrix: LazyTensor, blocks: slice) -> Tensor:
    codes = []
    for values in _values_of(matrix, blocks).split(_VALUES_PER_CALL):
        packed, _ = operators().quantize_4bit.default(values.float(), NF4.block_size, NF4.quant_type, torch.uint8)
        codes.append(packed.view(-1))
    return in_blocks(torch.cat(codes), NF4.block_size // 2)


def _largest_magnitudes(matrix: LazyTensor, blocks: slice) -> Tensor:
    """Return the scales of some blocks. This is much faster than quantising the blocks again for them."""
    return in_blocks(_values_of(matrix, blocks), NF4.block_size).abs().amax(dim=1).float()


def _values_of(matrix: LazyTensor, blocks: slice) -> Tensor:
    """Read the values in a range of blocks. A block may begin in one row and end in another."""
    rows, columns = matrix.shape
    start = blocks.start * NF4.block_size
    stop = min(blocks.stop * NF4.block_size, rows * columns)
    first_row = start // columns
    values = matrix.read((slice(first_row, math.ceil(stop / columns)), slice(0, columns))).reshape(-1)
    skipped = first_row * columns
    return values[start - skipped : stop - skipped]


def _read_dequantized(
    format: Format,
    read_codes: Callable[[slice], Tensor],
    read_scales: Callable[[slice], Tensor],
    width: int,
    box: Box,
) -> Tensor:
    """Read one box of a matrix, from only the blocks that its rows lie in."""
    rows, columns = box
    start = rows.start * width
    stop = rows.stop * width
    blocks = slice(start // format.block_size, math.ceil(stop / format.block_size))
    values = dequantize(read_codes(blocks), read_scales(blocks), format.quant_type, torch.float32)
    skipped = blocks.start * format.block_size
    return values[start - skipped : stop - skipped].view(-1, width)[:, columns]


def _transposed(matrix: LazyTensor) -> LazyTensor:
    return LazyTensor(matrix.shape[::-1], lambda box: matrix.read(box[::-1]).T)

"""AdamW with moments in 8 bits, with the kernel of bitsandbytes.

Its optimizer classes take neither FSDP's shards nor split masters, so its kernel is called on a rank's own values.
torchao's would compile a kernel for each shape of weight, which takes a C++ compiler on a CPU.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from bitsandbytes import functional as bnb
from torch import Tensor

from nemo_rl.checkpoint.shards import Block, Shard, cut, fill
from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.models.policy.cpu_offload import local
from nemo_rl.models.policy.interface import OptimizerSpec, Part
from nemo_rl.models.policy.update_rules.adamw import MOMENTS
from nemo_rl.models.policy.update_rules.chunks import Piece, chunks, masters_of
from nemo_rl.models.policy.update_rules.moments import moment_shards, open_moments

_BLOCK = 256  # values that share a scale. The kernel fixes it


class _Quantized(NamedTuple):
    """One moment of a part. A value is `levels[code]` times the scale of its block."""

    codes: Tensor
    scales: Tensor
    levels: Tensor

    def at(self, piece: Piece) -> "_Quantized":
        """Return views of a piece's codes and scales. A piece begins with a block."""
        blocks = slice(piece.span.start // _BLOCK, math.ceil(piece.span.stop / _BLOCK))
        return _Quantized(self.codes[piece.span], self.scales[blocks], self.levels)

    def dequantized(self) -> Tensor:
        return bnb.dequantize_blockwise(self.codes, absmax=self.scales, code=self.levels, blocksize=_BLOCK)

    def store(self, values: Tensor) -> None:
        codes, quantization = bnb.quantize_blockwise(values, code=self.levels, blocksize=_BLOCK)
        self.codes.copy_(codes)
        self.scales.copy_(quantization.absmax)


class QuantizedMoments:
    """AdamW's moments in 8 bits.

    The blocks run along a rank's own values, so they differ between layouts. A checkpoint therefore holds each moment
    twice: as it is stored, for a rank with the same values, and in bf16 under AdamW's names, for any other.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._moments: dict[Tensor, dict[str, _Quantized]] = {part.tensor: {} for part in parts}
        for name in MOMENTS:
            levels = bnb.create_dynamic_map(signed=name == "exp_avg")
            for part in parts:
                values = local(part.tensor)
                levels = levels.to(values.device)
                codes = values.new_zeros(values.numel(), dtype=torch.uint8)
                scales = values.new_zeros(math.ceil(values.numel() / _BLOCK), dtype=torch.float32)
                self._moments[part.tensor][name] = _Quantized(codes, scales, levels)

    def at(self, piece: Piece) -> list[_Quantized]:
        """Return a piece's first and second moment."""
        return [moment.at(piece) for moment in self._moments[piece.part.tensor].values()]

    def tensors(self) -> list[Tensor]:
        moments = [moment for of_a_part in self._moments.values() for moment in of_a_part.values()]
        return [tensor for moment in moments for tensor in (moment.codes, moment.scales)]

    def shards(self) -> Iterator[Shard]:
        """Yield the shards that this rank writes to a checkpoint."""
        for part in self._parts:
            if not part.is_first_copy:
                continue
            yield from self._as_stored(part)
            for name, moment in self._moments[part.tensor].items():
                values = torch.empty_like(part.tensor, dtype=torch.bfloat16)
                local(values).view(-1).copy_(moment.dequantized())
                yield from moment_shards(name, part, values)

    def load(self, folder: Path, weights: set[str]) -> None:
        """Load the moments of the named weights: exactly if the layout is the same, and else by quantising again."""
        stored = {part.tensor: self._as_stored(part) for part in self._parts}
        shapes = {shard.name: shard.shape for shards in stored.values() for shard in shards}
        saved = open_shards(folder, shapes, strict=False)
        others = []
        for part in self._parts:
            if all(shard.name in saved for shard in stored[part.tensor]):
                fill(stored[part.tensor], saved)
            else:
                others.append(part)
        for name in MOMENTS:
            self._quantize_saved(folder, name, others, weights)

    def _quantize_saved(self, folder: Path, name: str, parts: Sequence[Part], weights: set[str]) -> None:
        """Load one moment from its unquantised form. Only one part of it is in fp32 at a time."""
        shards = [shard for part in parts for shard in moment_shards(name, part, part.tensor)]
        saved = open_moments(folder, shards, weights)
        for part in parts:
            values = torch.zeros_like(part.tensor, dtype=torch.float32)
            fill((shard for shard in moment_shards(name, part, values) if shard.name in saved), saved)
            self._moments[part.tensor][name].store(local(values).view(-1))

    def _as_stored(self, part: Part) -> list[Shard]:
        """Return a part's codes and scales, under names that say which values of which weights the part holds."""
        regions = [(shard.name, shard.shape, shard.box) for shard in part.cut(part.tensor)]
        place = f"{regions[0][0]}.{xxhash.xxh64_hexdigest(repr(regions).encode())}"
        shards = []
        for name, moment in self._moments[part.tensor].items():
            for kind, tensor in (("codes", moment.codes), ("scales", moment.scales)):
                shards += cut(Block.whole(f"{name}_{kind}.{place}", tensor.shape), tensor)
        return shards


class AdamW8bit:
    """The update of `bitsandbytes.optim.AdamW8bit`, on fp32 master weights."""

    def __init__(self, parts: Sequence[Part], spec: OptimizerSpec) -> None:
        self._parts = parts
        self._spec = spec
        self.state = QuantizedMoments(parts)

    def apply(self, learning_rate: float, step: int) -> None:
        for chunk in chunks(self._parts):
            with masters_of(chunk) as masters:
                for piece, master in zip(chunk, masters, strict=True):
                    self._update(piece, master, learning_rate, step)

    def _update(self, piece: Piece, master: Tensor, learning_rate: float, step: int) -> None:
        first, second = self.state.at(piece)
        bnb.optimizer_update_8bit_blockwise(
            "adam",
            g=piece.gradient,
            p=master,
            state1=first.codes,
            state2=second.codes,
            beta1=self._spec.betas[0],
            beta2=self._spec.betas[1],
            beta3=0.0,  # this and alpha belong to another optimizer
            alpha=0.0,
            eps=self._spec.eps,
            step=step,
            lr=learning_rate,
            qmap1=first.levels,
            qmap2=second.levels,
            absmax1=first.scales,
            absmax2=second.scales,
            weight_decay=self._spec.weight_decay,
        )

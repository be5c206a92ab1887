"""Rows for new tokens in a model's embedding and head."""

from functools import cache

import torch
from torch import Tensor

from nemo_rl.checkpoint.shards import Box, LazyTensor, box_at, size_of

_ROWS_PER_READ = 4096


def with_new_tokens(old: LazyTensor, tokens: tuple[int, ...]) -> LazyTensor:
    """Return an embedding, a head or a head's bias with a fresh row for each of `tokens`. It grows if it has to.

    A new token starts as the mean of the old ones, which barely changes what the model predicts.
    """
    old_size, *row_shape = old.shape
    # A tokenizer may have had tokens without a row, between the last row and the new tokens. They get one too.
    new_rows = sorted({*tokens, *range(old_size, max(tokens))})

    @cache
    def mean_row() -> Tensor:
        return _mean_of_first_rows(old, new_rows[0])

    def read(box: Box) -> Tensor:
        values = torch.empty(size_of(box))
        start = box[0].start
        stop = box[0].stop
        if start < old_size:
            values[: old_size - start] = old.read((slice(start, min(stop, old_size)), *box[1:]))
        positions = [row - start for row in new_rows if start <= row < stop]
        if positions:
            values[positions] = mean_row()[box[1:]]
        return values

    new_size = max(old_size, new_rows[-1] + 1)
    return LazyTensor((new_size, *row_shape), read)


def _mean_of_first_rows(tensor: LazyTensor, count: int) -> Tensor:
    """Return the mean of the first `count` rows. Only a few rows are in memory at a time."""
    row_shape = list(tensor.shape[1:])
    whole_row = box_at([0] * len(row_shape), row_shape)
    sums = []
    for start in range(0, count, _ROWS_PER_READ):
        rows = slice(start, min(start + _ROWS_PER_READ, count))
        sums.append(tensor.read((rows, *whole_row)).sum(0, dtype=torch.float64))
    return (torch.stack(sums).sum(0) / count).float()

"""The columns of a `Batch`, which are joined into flat tensors only when somebody reads them.

A step of a large run has a hundred million tokens. The driver shuffles its samples, drops their untrained tokens and
hands them out in micro-batches, and it would need several copies of the step if each of those copied every column.

So a batch may read its values from the batch that it was made from. If those have been changed in place meanwhile,
that is an error, which torch's count of such changes reveals.
"""

from collections import UserDict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.errors import UserError

Rows = Callable[[int], Tensor]  # returns the values of the sample with this index

_HUGE_BYTES = 1 << 22


def new_zeros(values: Tensor, count: int) -> Tensor:
    """Return a flat tensor of `count` zeros with the type and the device of `values`."""
    size = count * values.element_size()
    if not values.is_cpu or size < _HUGE_BYTES:
        return values.new_zeros(count)
    # NumPy asks Linux for huge pages and torch does not. Touching small pages takes longer than filling them.
    return torch.from_numpy(np.zeros(size, np.uint8)).view(values.dtype)


def spans_of(lengths: Sequence[int]) -> list[slice]:
    """Return where each of several sequences lies when they are stored end to end."""
    return [slice(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]


def count_changes(tensor: Tensor) -> int:
    """Return how often a tensor, or any view of its memory, has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def _require_unchanged(name: str, changes: int) -> None:
    if changes:
        raise UserError(
            f"The column `{name}` was changed in place, and a batch that was made from it earlier shares its memory. "
            f"Use `batch = batch.with_columns({name}=...)` with a new tensor instead."
        )


class LazyColumn:
    """A column that is held sample by sample, until it is first read as a whole.

    Args:
        rows: Returns a sample's values. They may have a smaller type than the column.
        spans: Where each sample lies in the column.
        like: A tensor with the column's type, and with its shape after the first dimension.
    """

    def __init__(self, rows: Rows, spans: Sequence[slice], like: Tensor) -> None:
        self.like = like.new_empty((0, *like.shape[1:]))
        self._spans = spans
        self._values: Rows | Tensor = rows
        self._changes_by_joining = 0

    @property
    def changes(self) -> int:
        """How often the whole column has been changed in place since it was joined."""
        if isinstance(self._values, Tensor):
            return count_changes(self._values) - self._changes_by_joining
        return 0

    def __len__(self) -> int:
        return self._spans[-1].stop if self._spans else 0

    def row(self, sample: int) -> Tensor:
        """Return one sample's values."""
        if isinstance(self._values, Tensor):
            return self._values[self._spans[sample]]
        return self._values(sample)

    def joined(self) -> Tensor:
        """Return the whole column. From then on it takes the place of the rows."""
        if not isinstance(self._values, Tensor):
            column = self.like.new_empty((len(self), *self.like.shape[1:]))
            for sample, span in enumerate(self._spans):
                column[span] = self._values(sample)
            self._changes_by_joining = count_changes(column)
            self._values = column
        return self._values


class Columns(UserDict[str, Any]):
    """A dict of flat tensors by name. Its `data` may hold a `LazyColumn` in the place of a tensor."""

    def __getitem__(self, name: str) -> Tensor:
        column = self.data[name]
        return column.joined() if isinstance(column, LazyColumn) else column

    def __repr__(self) -> str:
        return repr(dict(self))

    @property
    def are_lazy(self) -> bool:
        """Whether any of them is a `LazyColumn`."""
        return any(isinstance(column, LazyColumn) for column in self.data.values())

    def like(self, name: str) -> Tensor:
        """Return a tensor of a column's type and of its shape after the first dimension, without joining it."""
        column = self.data[name]
        return column.like if isinstance(column, LazyColumn) else column

    def rows(self, name: str, spans: Sequence[slice]) -> Rows:
        """Return a function that reads one sample's values, without joining the column."""
        column = self.data[name]
        if isinstance(column, LazyColumn):
            return column.row
        return lambda sample: column[spans[sample]]

    def shared_rows(self, name: str, spans: Sequence[slice]) -> Rows:
        """Return `rows` for another batch to keep. They refuse to be read once the column has been changed in place."""
        column = self.data[name]
        rows = self.rows(name, spans)

        def changes() -> int:
            return column.changes if isinstance(column, LazyColumn) else count_changes(column)

        before = changes()

        def read(sample: int) -> Tensor:
            _require_unchanged(name, changes() - before)
            return rows(sample)

        return read


def shared_views(name: str, views: list[Tensor]) -> Rows:
    """Return rows that are views of a column. They refuse to be read once it has been changed in place."""
    before = list(map(count_changes, views))

    def read(sample: int) -> Tensor:
        _require_unchanged(name, count_changes(views[sample]) - before[sample])
        return views[sample]

    return read

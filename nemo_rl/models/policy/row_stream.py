"""The rows of one call to a backend, with the passes of their prefixes run in between."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.models.policy.interface import Backend, Output, PrefixBackend
from nemo_rl.models.policy.kept_prefix import KeptPrefix
from nemo_rl.models.policy.passes import Span
from nemo_rl.models.policy.row import Row

MicroBatches = Sequence[tuple[Batch, Span]]


@dataclass(frozen=True)
class RowStream:
    """Yields the rows that have outputs. `prepare` sees every row, also a prefix.

    A prefix runs forward before the first row that continues it, and backward once the last one has been trained on.
    """

    backend: Backend
    micro_batches: MicroBatches
    needs: frozenset[Output]
    prepare: Callable[[Row], Row]

    def __len__(self) -> int:
        return sum(not span.is_prefix for _, span in self.micro_batches)

    def __iter__(self) -> Iterator[Row]:
        prefixes: list[KeptPrefix] = []
        outputs: list[Tensor] = []  # of those prefixes

        def finish_prefixes(depth: int) -> None:
            while len(prefixes) > depth:
                _backward_from_the_branches(outputs.pop())
                prefixes.pop()

        for batch, span in self.micro_batches:
            finish_prefixes(span.depth)
            row = self.prepare(self.backend.make_row(batch, self.needs, span, prefixes))
            if row.prefix:
                prefixes.append(row.prefix)
                outputs.append(cast(PrefixBackend, self.backend).hidden_states(row))
            else:
                yield row
            del row  # it would keep a finished prefix's memory
        finish_prefixes(0)


def _backward_from_the_branches(output: Tensor) -> None:
    """Run a prefix's backward pass. No loss reads its output, and each layer adds the gradients of what it has kept."""
    if output.requires_grad:
        output.backward(torch.zeros_like(output))

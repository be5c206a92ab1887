"""Ragged samples, stored flat. There is no padding, and entry t of a column describes token t."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ADDED_BY = {
    "advantages": "run.add_advantages",
    "returns": "run.add_advantages",
    "reference_logprobs": "run.add_logprobs",
    "teacher_logprobs": "run.add_logprobs",
    "values": "run.add_values",
    "chosen": "run.minibatches",
}


class MissingColumn(KeyError):
    """A batch was asked for a column that it does not have."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Sample:
    """One sequence of tokens. `trained` says of each token whether the loss covers it, and is false for the first."""

    tokens: Sequence[int] | np.ndarray
    trained: Sequence[bool] | np.ndarray  # from roles and lengths, never from a token's id
    group: int = 0
    episode: int = 0
    columns: dict[str, Sequence[float] | np.ndarray] = field(default_factory=dict)  # a value per token; 0 if left out
    scalars: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    """Samples end to end, with no padding. A batch never changes: its methods return a new one.

    A column, `batch[name]`, has a value for each token. Every batch has `tokens` and `trained`. A scalar,
    `batch.scalars[name]`, has a value for each sample. Every batch has `group` and `episode`, and a sampled batch
    has `reward`.

    Example:
        correct = batch.select(batch.scalars["reward"] > 0)
        response_lengths = batch.sum_per_sample(batch["trained"].long())
    """

    lengths: Tensor
    columns: dict[str, Tensor]
    scalars: dict[str, Tensor]
    media: dict[int, Any] = field(default_factory=dict)  # on the way to a backend, the payloads of negative tokens

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> "Batch":
        """Join samples, of which there must be at least one."""

        def join(rows: list[Any], dtype: torch.dtype) -> Tensor:
            return torch.cat([torch.as_tensor(row, dtype=dtype) for row in rows])

        if any(sample.trained[0] for sample in samples):
            raise ValueError("a sample's first token has no context, so it cannot be trained")
        columns = {
            name: join(
                [s.columns[name] if name in s.columns else np.zeros(len(s.tokens)) for s in samples], torch.float32
            )
            for name in dict.fromkeys(name for sample in samples for name in sample.columns)
        }
        columns["tokens"] = join([s.tokens for s in samples], torch.int64)
        columns["trained"] = join([s.trained for s in samples], torch.bool)
        scalars = {
            name: torch.tensor([s.scalars[name] for s in samples], dtype=torch.float64) for name in samples[0].scalars
        }
        scalars["group"] = torch.tensor([s.group for s in samples])
        scalars["episode"] = torch.tensor([s.episode for s in samples])
        return cls(torch.tensor([len(s.tokens) for s in samples]), columns, scalars)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, column: str) -> Tensor:
        if column not in self.columns:
            hint = f"`{_ADDED_BY[column]}` adds it" if column in _ADDED_BY else f"It has {', '.join(self.columns)}"
            if column in self.scalars:
                hint = f"There is one for each sample, in `batch.scalars[{column!r}]`"
            raise MissingColumn(f"The batch has no column `{column}`. {hint}.")
        return self.columns[column]

    def with_columns(self, **columns: Tensor) -> "Batch":
        """Add or replace columns, each with a value for every token."""
        return replace(self, columns=self.columns | columns)

    def with_scalars(self, **scalars: Tensor) -> "Batch":
        """Add or replace scalars, each with a value for every sample."""
        return replace(self, scalars=self.scalars | scalars)

    def without(self, column: str) -> "Batch":
        """Leave out a column."""
        return replace(self, columns={name: values for name, values in self.columns.items() if name != column})

    def split(self, column: str) -> tuple[Tensor, ...]:
        """Return a column as one tensor for each sample."""
        return self[column].split(self.lengths.tolist())

    def spread(self, per_sample: Tensor) -> Tensor:
        """Repeat each sample's value over its tokens."""
        return per_sample.repeat_interleave(self.lengths)

    def sum_per_sample(self, per_token: Tensor) -> Tensor:
        """Sum a value for each token over each sample."""
        owners = self.spread(torch.arange(len(self), device=per_token.device))
        return per_token.new_zeros(len(self)).index_add(0, owners, per_token)

    def sum_per_episode(self, per_token: Tensor) -> Tensor:
        """Return for each sample the sum over all the tokens of its episode."""
        episodes, owners = self.scalars["episode"].unique(return_inverse=True)
        return per_token.new_zeros(len(episodes)).index_add(0, self.spread(owners), per_token)[owners]

    def mean_per_sample(self, per_token: Tensor) -> Tensor:
        """Average a value for each token over each sample. A sample without tokens gets 0."""
        return self.sum_per_sample(per_token) / self.lengths.clamp(min=1)

    def token_indices(self, samples: Sequence[int] | Tensor) -> Tensor:
        """Return where these samples' tokens lie in the columns."""
        chosen = torch.as_tensor(samples, dtype=torch.int64)
        lengths = self.lengths[chosen]
        shifts = self._starts[chosen] - (lengths.cumsum(0) - lengths)
        return torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)

    def select(self, samples: Sequence[int] | Tensor) -> "Batch":
        """Return the samples at these indices, in this order, or those that a tensor of booleans marks."""
        chosen = torch.as_tensor(samples)
        chosen = chosen.nonzero()[:, 0] if chosen.dtype == torch.bool else chosen.long()
        tokens = self.token_indices(chosen)
        columns = {name: column[tokens] for name, column in self.columns.items()}
        return Batch(self.lengths[chosen], columns, {name: scalar[chosen] for name, scalar in self.scalars.items()})

    def trained_only(self) -> "Batch":
        """Return the same samples without their untrained tokens, so that nothing stored there can leak."""
        trained = self["trained"]
        columns = {name: column[trained] for name, column in self.columns.items()}
        return Batch(self.sum_per_sample(trained.long()), columns, self.scalars)

    def to(self, device: torch.device) -> "Batch":
        """Move the tensors to a device."""
        columns = {name: column.to(device) for name, column in self.columns.items()}
        return Batch(self.lengths.to(device), columns, {name: s.to(device) for name, s in self.scalars.items()})

    def groups(self, samples: Sequence[int] | None = None) -> list[list[int]]:
        """List the samples of each group, or those that are in `samples`, in order of first appearance."""
        return self._members("group", samples)

    def episodes(self) -> list[list[int]]:
        """List the samples of each episode, in order of first appearance."""
        return self._members("episode", None)

    def _members(self, kind: str, samples: Sequence[int] | None) -> list[list[int]]:
        members: dict[int, list[int]] = {}
        owners = self.scalars[kind].tolist()
        for index in range(len(self)) if samples is None else samples:
            members.setdefault(owners[index], []).append(index)
        return list(members.values())

    @cached_property
    def _starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

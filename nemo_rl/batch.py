"""Ragged samples, stored flat. There is no padding, and entry t of a column describes token t."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Sample:
    tokens: Sequence[int] | np.ndarray
    trained: Sequence[bool] | np.ndarray  # from roles and lengths, never from a token's id
    group: int = 0
    episode: int = 0
    columns: dict[str, Sequence[float] | np.ndarray] = field(default_factory=dict)  # a value per token; 0 if left out
    scalars: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    """Samples end to end. `batch[name]` is a column, with a value per token; a scalar has one per sample."""

    lengths: Tensor
    columns: dict[str, Tensor]
    scalars: dict[str, Tensor]
    media: dict[int, Any] = field(default_factory=dict)  # on the way to a backend, the payloads of negative tokens

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> "Batch":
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
        return self.columns[column]

    def with_columns(self, **columns: Tensor) -> "Batch":
        return replace(self, columns=self.columns | columns)

    def with_scalars(self, **scalars: Tensor) -> "Batch":
        return replace(self, scalars=self.scalars | scalars)

    def without(self, column: str) -> "Batch":
        return replace(self, columns={name: values for name, values in self.columns.items() if name != column})

    def split(self, column: str) -> tuple[Tensor, ...]:
        """A column as one tensor per sample."""
        return self[column].split(self.lengths.tolist())

    def spread(self, per_sample: Tensor) -> Tensor:
        """Repeat each sample's value over its tokens."""
        return per_sample.repeat_interleave(self.lengths)

    def sum_per_sample(self, per_token: Tensor) -> Tensor:
        owners = self.spread(torch.arange(len(self), device=per_token.device))
        return per_token.new_zeros(len(self)).index_add(0, owners, per_token)

    def sum_per_episode(self, per_token: Tensor) -> Tensor:
        """For each sample, over all samples of its episode."""
        episodes, owners = self.scalars["episode"].unique(return_inverse=True)
        return per_token.new_zeros(len(episodes)).index_add(0, self.spread(owners), per_token)[owners]

    def mean_per_sample(self, per_token: Tensor) -> Tensor:
        """0 for a sample without tokens."""
        return self.sum_per_sample(per_token) / self.lengths.clamp(min=1)

    def token_indices(self, samples: Sequence[int] | Tensor) -> Tensor:
        """Where these samples' tokens lie in the columns."""
        chosen = torch.as_tensor(samples, dtype=torch.int64)
        lengths = self.lengths[chosen]
        shifts = self._starts[chosen] - (lengths.cumsum(0) - lengths)
        return torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)

    def select(self, samples: Sequence[int] | Tensor) -> "Batch":
        chosen = torch.as_tensor(samples, dtype=torch.int64)
        tokens = self.token_indices(chosen)
        columns = {name: column[tokens] for name, column in self.columns.items()}
        return Batch(self.lengths[chosen], columns, {name: scalar[chosen] for name, scalar in self.scalars.items()})

    def trained_only(self) -> "Batch":
        """The same samples without their untrained tokens, so that nothing stored there can leak."""
        trained = self["trained"]
        columns = {name: column[trained] for name, column in self.columns.items()}
        return Batch(self.sum_per_sample(trained.long()), columns, self.scalars)

    def to(self, device: torch.device) -> "Batch":
        columns = {name: column.to(device) for name, column in self.columns.items()}
        return Batch(self.lengths.to(device), columns, {name: s.to(device) for name, s in self.scalars.items()})

    def groups(self, samples: Sequence[int] | None = None) -> list[list[int]]:
        """The samples of each group, or those of them that are in `samples`, in order of first appearance."""
        return self._members("group", samples)

    def episodes(self) -> list[list[int]]:
        """The samples of each episode, in order of first appearance."""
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

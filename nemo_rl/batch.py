"""`Sample` and `Batch`: token sequences of different lengths, stored end to end without padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.errors import UserError

# The method that adds each optional column, for the error that a missing column gives.
_ADDED_BY = {
    "advantages": "run.add_advantages",
    "returns": "run.add_advantages",
    "reference_logprobs": "run.add_logprobs",
    "teacher_logprobs": "run.add_logprobs",
    "values": "run.add_values",
    "chosen": "run.minibatches",
}

# The columns that replay an engine's choices. They keep their own integer types.
ROUTES = "routes"
NUM_KEPT = "num_kept"


class MissingColumn(KeyError):
    """A batch was asked for a column that it does not have."""

    def __str__(self) -> str:
        return str(self.args[0])  # `KeyError` would put the message in quotes


def require_one_each(values: object, count: int, unit: str, what: str, hint: str = "") -> None:
    """Raise a `UserError` unless `values` is a flat tensor of `count` values.

    A tensor of another shape might be broadcast or cut later, and silently give a wrong result.

    Args:
        values: What to check.
        count: The number of values that it must have.
        unit: What there must be one value for, in the plural, such as `"tokens"`.
        what: The subject of the error's sentence.
        hint: A sentence of advice to add to the error.
    """
    if not isinstance(values, Tensor):
        found = f"is a {type(values).__name__}"
    elif values.shape != (count,):
        found = f"has the shape {list(values.shape)}"
    else:
        return
    message = f"{what} must be a tensor with a value for each of the {count} {unit}, and {found}."
    raise UserError(f"{message} {hint}" if hint else message)


@dataclass(frozen=True)
class Sample:
    """One token sequence, such as a prompt and its response.

    Args:
        tokens: The token ids.
        trained: For each token, whether the loss covers it. Derive this from roles and lengths, never from a token's
            id. The first token has no context, so it cannot be trained.
        group: An id shared by samples that are compared with each other, such as the responses to one prompt.
        episode: An id shared by the samples of one episode. A multi-turn episode may need several samples.
        columns: Named values with one entry per token. In a batch, a sample that lacks a column gets zeros.
        scalars: Named values for the whole sample, such as its reward. All samples of a batch need the same names.
        kept_tokens: As in a `Batch`.

    Example:
        >>> Sample(tokens=[5, 6, 7], trained=[False, True, True], scalars={"reward": 1.0}).tokens
        [5, 6, 7]
    """

    tokens: Sequence[int] | np.ndarray
    trained: Sequence[bool] | np.ndarray
    group: int = 0
    episode: int = 0
    columns: dict[str, Sequence[float] | np.ndarray] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)
    kept_tokens: np.ndarray | None = None


@dataclass(frozen=True)
class Batch:
    """Samples stored end to end in flat tensors, without padding.

    Entry t of a column describes token t. For example, a log-prob at t is that of token t given the tokens before it,
    so you never shift by one. A batch is immutable, and its methods return new batches.

    Attributes:
        lengths: The number of tokens in each sample.
        columns: Tensors with one value per token, read as `batch[name]`. They include `tokens` and `trained`.
        scalars: Tensors with one value per sample. They include `group` and `episode`.
        media: The images and videos that negative token ids stand for. It is set only on the way to a backend.
        kept_tokens: The tokens that `top_p`, `top_k` or `min_p` left the sampler to choose from, end to end. The
            column `num_kept` says how many belong to each token, and is 0 where nothing was cut off.

    The column `routes` has the experts that the sampler sent each token to, as a matrix of [layers with experts,
    experts per token]. An entry is an expert's index plus 1, or 0 where the trainer chooses for itself.

    Example:
        >>> batch = Batch.from_samples([Sample([5, 6, 7], [False, True, True]), Sample([5, 8], [False, True])])
        >>> batch["tokens"]
        tensor([5, 6, 7, 5, 8])
        >>> batch = batch.with_columns(advantages=batch.spread(torch.tensor([1.0, -1.0])))
        >>> batch.trained_only()["advantages"]
        tensor([ 1.,  1., -1.])
    """

    lengths: Tensor
    columns: dict[str, Tensor]
    scalars: dict[str, Tensor]
    media: dict[int, Any] = field(default_factory=dict)
    kept_tokens: Tensor | None = None

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> "Batch":
        """Build a batch from one or more samples."""

        def join(rows: list[Any], dtype: torch.dtype) -> Tensor:
            return torch.cat([torch.as_tensor(row, dtype=dtype) for row in rows])

        if any(sample.trained[0] for sample in samples):
            raise ValueError("a sample's first token has no context, so it cannot be trained")
        column_names = dict.fromkeys(name for sample in samples for name in sample.columns)
        columns = {}
        for name in column_names:
            like = np.asarray(next(s.columns[name] for s in samples if name in s.columns))
            rows = [
                s.columns[name] if name in s.columns else np.zeros((len(s.tokens), *like.shape[1:]), like.dtype)
                for s in samples
            ]
            if name in (ROUTES, NUM_KEPT):
                columns[name] = torch.from_numpy(np.concatenate(rows))
            else:
                columns[name] = join(rows, torch.float32)
        columns["tokens"] = join([s.tokens for s in samples], torch.int64)
        columns["trained"] = join([s.trained for s in samples], torch.bool)
        scalars = {}
        for name in samples[0].scalars:
            scalars[name] = torch.tensor([s.scalars[name] for s in samples], dtype=torch.float64)
        scalars["group"] = torch.tensor([s.group for s in samples])
        scalars["episode"] = torch.tensor([s.episode for s in samples])
        lengths = torch.tensor([len(s.tokens) for s in samples])
        kept = [s.kept_tokens for s in samples if s.kept_tokens is not None]
        return cls(lengths, columns, scalars, kept_tokens=join(kept, torch.int32) if kept else None)

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self.lengths)

    def __getitem__(self, column: str) -> Tensor:
        if column in self.columns:
            return self.columns[column]
        if column in self.scalars:
            hint = f"There is one for each sample, in `batch.scalars[{column!r}]`"
        elif column in _ADDED_BY:
            hint = f"`{_ADDED_BY[column]}` adds it"
        else:
            hint = f"It has {', '.join(self.columns)}"
        raise MissingColumn(f"The batch has no column `{column}`. {hint}.")

    def with_columns(self, **columns: Tensor) -> "Batch":
        """Return a batch with these per-token columns added or replaced."""
        num_tokens = len(self["tokens"])  # summing `lengths` instead would wait for the GPU
        for name, column in columns.items():
            require_one_each(column, num_tokens, "tokens", f"The column `{name}`")
        batch = self
        if "tokens" in columns and not torch.equal(columns["tokens"], self["tokens"]):
            batch = self.without(ROUTES).without(NUM_KEPT)  # the sampler made those choices for other tokens
        return replace(batch, columns=batch.columns | columns)

    def with_scalars(self, **scalars: Tensor) -> "Batch":
        """Return a batch with these per-sample values added or replaced."""
        for name, scalar in scalars.items():
            require_one_each(scalar, len(self), "samples", f"The scalar `{name}`")
        return replace(self, scalars=self.scalars | scalars)

    def without(self, column: str) -> "Batch":
        """Return a batch without this column."""
        columns = {name: values for name, values in self.columns.items() if name != column}
        return replace(self, columns=columns, kept_tokens=self.kept_tokens if NUM_KEPT in columns else None)

    def split(self, column: str) -> tuple[Tensor, ...]:
        """Return a column as one tensor per sample."""
        return self[column].split(self.lengths.tolist())

    def spread(self, per_sample: Tensor) -> Tensor:
        """Repeat each sample's value over its tokens."""
        return per_sample.repeat_interleave(self.lengths)

    def sum_per_sample(self, per_token: Tensor) -> Tensor:
        """Sum a per-token tensor over each sample's tokens."""
        sample_of_token = self.spread(torch.arange(len(self), device=per_token.device))
        return per_token.new_zeros(len(self)).index_add(0, sample_of_token, per_token)

    def sum_per_episode(self, per_token: Tensor) -> Tensor:
        """Sum a per-token tensor over each episode, and return for each sample the sum of its episode."""
        episodes, episode_of_sample = self.scalars["episode"].unique(return_inverse=True)
        episode_of_token = self.spread(episode_of_sample)
        sums = per_token.new_zeros(len(episodes)).index_add(0, episode_of_token, per_token)
        return sums[episode_of_sample]

    def mean_per_sample(self, per_token: Tensor) -> Tensor:
        """Average a per-token tensor over each sample's tokens. A sample without tokens gets 0."""
        return self.sum_per_sample(per_token) / self.lengths.clamp(min=1)

    def token_indices(self, samples: Sequence[int] | Tensor) -> Tensor:
        """Return the indices of these samples' tokens in the columns."""
        chosen = torch.as_tensor(samples, dtype=torch.int64)
        return ragged_indices(self._starts[chosen], self.lengths[chosen])

    def kept_tokens_of(self, tokens: Tensor) -> Tensor | None:
        """Return the part of `kept_tokens` that belongs to the tokens with these indices in the columns."""
        if self.kept_tokens is None:
            return None
        return self.kept_tokens[ragged_indices(self._kept_starts[tokens], self[NUM_KEPT][tokens].long())]

    def select(self, samples: Sequence[int] | Tensor) -> "Batch":
        """Return a batch of the samples with these indices, in this order, or of those that booleans mark."""
        chosen = torch.as_tensor(samples)
        chosen = chosen.nonzero()[:, 0] if chosen.dtype == torch.bool else chosen.long()
        tokens = self.token_indices(chosen)
        columns = {name: column[tokens] for name, column in self.columns.items()}
        scalars = {name: scalar[chosen] for name, scalar in self.scalars.items()}
        return Batch(self.lengths[chosen], columns, scalars, kept_tokens=self.kept_tokens_of(tokens))

    def trained_only(self) -> "Batch":
        """Return the same samples without their untrained tokens, so that a loss needs no mask.

        They cannot run through a model any more, so the sampler's routes and kept tokens are left out too.
        """
        trained = self["trained"]
        columns = {name: column[trained] for name, column in self.columns.items() if name not in (ROUTES, NUM_KEPT)}
        return Batch(self.sum_per_sample(trained.long()), columns, self.scalars)

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on another device."""
        columns = {name: column.to(device) for name, column in self.columns.items()}
        scalars = {name: scalar.to(device) for name, scalar in self.scalars.items()}
        kept_tokens = None if self.kept_tokens is None else self.kept_tokens.to(device)
        return Batch(self.lengths.to(device), columns, scalars, kept_tokens=kept_tokens)

    def groups(self, samples: Sequence[int] | None = None) -> list[list[int]]:
        """Return the sample indices of each group, in order of first appearance. `samples` limits them to a subset."""
        return self._members("group", samples)

    def episodes(self) -> list[list[int]]:
        """Return the sample indices of each episode, in order of first appearance."""
        return self._members("episode", None)

    def _members(self, scalar: str, samples: Sequence[int] | None) -> list[list[int]]:
        """Group sample indices by their value of a scalar."""
        members: dict[int, list[int]] = {}
        ids = self.scalars[scalar].tolist()
        if samples is None:
            samples = range(len(self))
        for index in samples:
            members.setdefault(ids[index], []).append(index)
        return list(members.values())

    @cached_property
    def _starts(self) -> Tensor:
        """The index of each sample's first token in the columns."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def _kept_starts(self) -> Tensor:
        """For each token, the index of its first entry in `kept_tokens`."""
        return self[NUM_KEPT].cumsum(0) - self[NUM_KEPT]


def ragged_indices(starts: Tensor, lengths: Tensor) -> Tensor:
    """Return the indices of these ranges, end to end."""
    starts_in_result = lengths.cumsum(0) - lengths
    return torch.arange(int(lengths.sum())) + (starts - starts_in_result).repeat_interleave(lengths)

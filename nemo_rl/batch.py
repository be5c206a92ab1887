"""`Sample` and `Batch`: token sequences of different lengths, stored end to end without padding."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from nemo_rl.columns import Columns, LazyColumn, Rows, new_zeros, shared_views, spans_of
from nemo_rl.errors import UserError
from nemo_rl.upload import upload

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

# A selection with less than this share of a batch's tokens is copied, so that it does not keep the whole batch alive.
_SMALL_SELECTION = 1 / 8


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


class Hint(NamedTuple):
    """How a sample begins, and the tokens that a teacher with a hint reads in their place."""

    original: tuple[int, ...]
    replacement: tuple[int, ...]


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
        hint: What a teacher with a hint reads in place of the first tokens.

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
    hint: Hint | None = None


@dataclass(frozen=True)
class Batch:
    """Samples stored end to end in flat tensors, without padding.

    Entry t of a column describes token t. For example, a log-prob at t is that of token t given the tokens before it,
    so you never shift by one. A batch is immutable: its methods return new batches, which may share its memory. So do
    not change a column in place: a batch that still shares it then raises an error when it is read.

    Attributes:
        lengths: The number of tokens in each sample.
        columns: Tensors with one value per token, read as `batch[name]`. They include `tokens` and `trained`.
        scalars: Tensors with one value per sample. They include `group` and `episode`.
        media: The images and videos that negative token ids stand for. It is set only on the way to a backend.
        kept_tokens: The tokens that `top_p`, `top_k` or `min_p` left the sampler to choose from, end to end. The
            column `num_kept` says how many belong to each token, and is 0 where nothing was cut off.
        hints: Each sample's `hint`, if they all have one.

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
    columns: Mapping[str, Tensor]
    scalars: dict[str, Tensor]
    media: dict[int, Any] = field(default_factory=dict)
    kept_tokens: Tensor | None = None
    hints: Sequence[Hint] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Columns):
            object.__setattr__(self, "columns", Columns(self.columns))

    @classmethod
    def from_samples(cls, samples: Iterable[Sample]) -> "Batch":
        """Build a batch from one or more samples."""
        # Each sample is copied as it comes, so that a generator's samples never all exist twice.
        rows = []
        values = []
        kept = []
        for sample in samples:
            if sample.trained[0]:
                raise ValueError("a sample's first token has no context, so it cannot be trained")
            rows.append(_compact_rows(sample))
            values.append((sample.scalars, sample.group, sample.episode, sample.hint))
            if sample.kept_tokens is not None:
                kept.append(torch.as_tensor(sample.kept_tokens, dtype=torch.int32))

        own_scalars, groups, episodes, hints = zip(*values, strict=True)
        scalars = {}
        for name in own_scalars[0]:
            scalars[name] = torch.tensor([own[name] for own in own_scalars], dtype=torch.float64)
        scalars["group"] = torch.tensor(groups)
        scalars["episode"] = torch.tensor(episodes)

        lengths = [len(own["tokens"]) for own in rows]
        spans = spans_of(lengths)
        columns = Columns()
        for name in dict.fromkeys(name for own in rows for name in own):
            like = next(own[name] for own in rows if name in own)
            column = [
                own[name] if name in own else like.new_zeros((length, *like.shape[1:]))
                for own, length in zip(rows, lengths, strict=True)
            ]
            # Routes take one byte in some samples and two in others.
            dtype = torch.int64 if name == "tokens" else reduce(torch.promote_types, {row.dtype for row in column})
            columns[name] = LazyColumn(column.__getitem__, spans, like.to(dtype))
        kept_tokens = torch.cat(kept) if kept else None
        return cls(torch.tensor(lengths), columns, scalars, {}, kept_tokens, None if None in hints else hints)

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self.lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tensor takes ten times as long to pickle as an array, and a step may have thousands of micro-batches.
        columns = {name: _as_array(column) for name, column in self.columns.items()}
        scalars = {name: _as_array(scalar) for name, scalar in self.scalars.items()}
        kept_tokens = _as_array(self.kept_tokens)
        return _unpickled, (_as_array(self.lengths), columns, scalars, self.media, kept_tokens, self.hints)

    @property
    def num_tokens(self) -> int:
        """The number of tokens in all samples together."""
        return len(self._columns.data["tokens"])  # summing `lengths` instead would wait for the GPU

    def __getitem__(self, column: str) -> Tensor:
        self._require(column)
        return self.columns[column]

    def with_columns(self, **columns: Tensor) -> "Batch":
        """Return a batch with these per-token columns added or replaced."""
        for name, column in columns.items():
            require_one_each(column, self.num_tokens, "tokens", f"The column `{name}`")
        batch = self
        if "tokens" in columns and not torch.equal(columns["tokens"], self["tokens"]):
            batch = self.without(ROUTES).without(NUM_KEPT)  # the sampler made those choices for other tokens
        return replace(batch, columns=batch._columns.data | columns)

    def with_scalars(self, **scalars: Tensor) -> "Batch":
        """Return a batch with these per-sample values added or replaced."""
        for name, scalar in scalars.items():
            require_one_each(scalar, len(self), "samples", f"The scalar `{name}`")
        return replace(self, scalars=self.scalars | scalars)

    def without(self, column: str) -> "Batch":
        """Return a batch without this column."""
        columns = {name: values for name, values in self._columns.data.items() if name != column}
        return replace(self, columns=columns, kept_tokens=self.kept_tokens if NUM_KEPT in columns else None)

    def split(self, column: str) -> tuple[Tensor, ...]:
        """Return a column as one tensor per sample."""
        return self[column].split(self.lengths.tolist())

    def rows(self, column: str) -> Iterator[Tensor]:
        """Yield each sample's values of a column. Unlike `split` it copies nothing, and token ids may be int32."""
        self._require(column)
        return map(self._columns.rows(column, self._spans), range(len(self)))

    def spread(self, per_sample: Tensor) -> Tensor:
        """Repeat each sample's value over its tokens."""
        if not (_is_plain(per_sample) and per_sample.shape == self.lengths.shape):
            return per_sample.repeat_interleave(self.lengths, output_size=self.num_tokens)
        # Torch would first build an index of eight bytes a token.
        per_token = new_zeros(per_sample, int(self.lengths.sum()))
        for span, value in zip(self._spans, per_sample.tolist(), strict=True):
            per_token[span] = value
        return per_token

    def sum_per_sample(self, per_token: Tensor) -> Tensor:
        """Sum a per-token tensor over each sample's tokens."""
        return self._sum_by(torch.arange(len(self), device=per_token.device), len(self), per_token)

    def sum_per_episode(self, per_token: Tensor) -> Tensor:
        """Sum a per-token tensor over each episode, and return for each sample the sum of its episode."""
        count, episode_of_sample = self.numbered("episode")
        return self._sum_by(episode_of_sample, count, per_token)[episode_of_sample]

    def numbered(self, scalar: str) -> tuple[int, Tensor]:
        """Return how many values a scalar such as `group` has, and for each sample the rank of its own among them."""
        device = self.scalars[scalar].device
        values, ranks = self._ids_on_cpu.get(scalar, self.scalars[scalar]).unique(return_inverse=True)
        return len(values), upload(ranks, device)

    def has_nonzero(self, column: str) -> Tensor:
        """Return for each sample whether any of its values in a column is not 0."""
        return torch.tensor([bool(row.count_nonzero()) for row in self.rows(column)], dtype=torch.bool)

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
        indices = chosen.tolist()
        lengths = self.lengths[chosen]
        spans = spans_of(lengths.tolist())
        is_small = bool(spans) and spans[-1].stop < _SMALL_SELECTION * self.num_tokens
        columns = Columns()
        for name in self.columns:
            rows = list(map(self._columns.rows(name, self._spans), indices))
            like = self._columns.like(name)
            if is_small:
                columns[name] = torch.cat(rows).to(like.dtype)
            else:
                columns[name] = LazyColumn(shared_views(name, rows), spans, like)
        scalars = {name: scalar[chosen] for name, scalar in self.scalars.items()}
        kept_tokens = None
        if self.kept_tokens is not None:
            pieces = [self.kept_tokens[self._kept_spans[sample]] for sample in indices]
            kept_tokens = torch.cat(pieces) if pieces else self.kept_tokens.new_empty(0)
        hints = None if self.hints is None else [self.hints[sample] for sample in indices]
        return Batch(lengths, columns, scalars, kept_tokens=kept_tokens, hints=hints)

    def trained_only(self) -> "Batch":
        """Return the same samples without their untrained tokens, so that a loss needs no mask.

        They cannot run through a model any more, so the sampler's routes and kept tokens are left out too.
        """
        names = [name for name in self.columns if name not in (ROUTES, NUM_KEPT)]
        if not self._columns.are_lazy:  # as in a micro-batch, of which a loss reads most columns
            trained = self["trained"]
            columns = {name: self[name][trained] for name in names}
            return Batch(self.sum_per_sample(trained.long()), columns, self.scalars)
        places = self._trained_places()

        def trained_rows(rows: Rows) -> Rows:
            return lambda sample: rows(sample)[places[sample].picker]

        lengths = torch.tensor([own.size for own in places], dtype=torch.int64)
        return Batch(lengths, self._lazy_columns(names, trained_rows, lengths), self.scalars)

    def from_trained(self, values: Tensor, samples: Iterable[int] | None = None) -> Tensor:
        """Return a column that has these values at the trained tokens, and 0 elsewhere. This undoes `trained_only`.

        With `samples`, the values are those of only these samples, in this order.
        """
        chosen = list(range(len(self)) if samples is None else samples)
        places = self._trained_places()
        column = new_zeros(values, self.num_tokens)
        for sample, own in zip(chosen, values.split([places[sample].size for sample in chosen]), strict=True):
            column[self._spans[sample]][places[sample].picker] = own
        return column

    def merge_samples(self, members: Sequence[Sequence[int]]) -> "Batch":
        """Return a batch with one sample for each list of samples, which has their tokens and the first's scalars.

        It cannot run through a model, so the sampler's routes and kept tokens are left out.
        """

        def joined_rows(rows: Rows) -> Rows:
            return lambda index: torch.cat([rows(sample) for sample in members[index]])

        own_lengths = self.lengths.tolist()
        lengths = torch.tensor([sum(own_lengths[sample] for sample in samples) for samples in members])
        names = [name for name in self.columns if name not in (ROUTES, NUM_KEPT)]
        firsts = [samples[0] for samples in members]
        scalars = {name: scalar[firsts] for name, scalar in self.scalars.items()}
        return Batch(lengths, self._lazy_columns(names, joined_rows, lengths), scalars)

    def with_lazy_column(self, name: str, rows: Rows, dtype: torch.dtype) -> "Batch":
        """Return a batch with a column that is computed only if it is read. `rows(i)` returns sample i's values."""
        column = LazyColumn(rows, self._spans, torch.empty(0, dtype=dtype))
        return replace(self, columns=Columns(self._columns.data | {name: column}))

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on another device."""
        columns = {name: upload(column, device) for name, column in self.columns.items()}
        scalars = {name: upload(scalar, device) for name, scalar in self.scalars.items()}
        kept_tokens = None if self.kept_tokens is None else upload(self.kept_tokens, device)
        moved = Batch(upload(self.lengths, device), columns, scalars, kept_tokens=kept_tokens)
        moved._ids_on_cpu.update({name: ids for name, ids in self.scalars.items() if ids.is_cpu})
        return moved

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

    def _require(self, column: str) -> None:
        """Raise `MissingColumn` unless the batch has this column."""
        if column in self.columns:
            return
        if column in self.scalars:
            hint = f"There is one for each sample, in `batch.scalars[{column!r}]`"
        elif column in _ADDED_BY:
            hint = f"`{_ADDED_BY[column]}` adds it"
        else:
            hint = f"It has {', '.join(self.columns)}"
        raise MissingColumn(f"The batch has no column `{column}`. {hint}.")

    def _lazy_columns(self, names: Iterable[str], derive: Callable[[Rows], Rows], lengths: Tensor) -> Columns:
        """Return the columns of a new batch with these lengths. `derive` turns a column's rows into the new rows."""
        own = self._columns
        spans = spans_of(lengths.tolist())
        columns = Columns()
        for name in names:
            columns[name] = LazyColumn(derive(own.shared_rows(name, self._spans)), spans, own.like(name))
        return columns

    def _trained_places(self) -> list["_Places"]:
        """Return where the trained tokens lie in each sample. This is not cached, as a loop may edit the mask."""
        return [_Places.of(mask) for mask in self.rows("trained")]

    def _sum_by(self, owners: Tensor, count: int, per_token: Tensor) -> Tensor:
        """Add each sample's values to the one of `count` sums that `owners` names for it."""
        sums = per_token.new_zeros(count)
        if not _is_plain(per_token):
            return sums.index_add(0, owners.repeat_interleave(self.lengths, output_size=self.num_tokens), per_token)
        # The same additions in the same order, without an index of eight bytes a token for the whole batch.
        for owner, row in zip(owners, per_token.split(self.lengths.tolist()), strict=True):
            sums.index_add_(0, owner.expand(len(row)), row)
        return sums

    @property
    def _columns(self) -> Columns:
        return cast(Columns, self.columns)

    @cached_property
    def _ids_on_cpu(self) -> dict[str, Tensor]:
        """The scalars as they were before `to`, so that counting their values need not wait for the GPU."""
        return {}

    @cached_property
    def _spans(self) -> list[slice]:
        """Where each sample lies in the columns."""
        return spans_of(self.lengths.tolist())

    @cached_property
    def _kept_spans(self) -> list[slice]:
        """Where each sample's part lies in `kept_tokens`."""
        return spans_of([int(row.sum()) for row in self.rows(NUM_KEPT)])

    @cached_property
    def _starts(self) -> Tensor:
        """The index of each sample's first token in the columns."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def _kept_starts(self) -> Tensor:
        """For each token, the index of its first entry in `kept_tokens`."""
        return self[NUM_KEPT].cumsum(0) - self[NUM_KEPT]


class _Places(NamedTuple):
    """The tokens of a sample that a mask marks: an index that picks them, and their number."""

    picker: slice | Tensor
    size: int

    @classmethod
    def of(cls, mask: Tensor) -> "_Places":
        """A single run of tokens, such as a response, gets a slice, which picks them without a copy."""
        marks = mask.numpy(force=True)
        size = int(np.count_nonzero(marks))
        first = int(marks.argmax()) if size else 0
        run = slice(first, first + size)
        return cls(run if marks[run].all() else mask.clone(), size)


def _compact_rows(sample: Sample) -> dict[str, Tensor]:
    """Return a copy of each of a sample's columns, in the smallest type that loses nothing of what a batch shows."""
    rows = {}
    for name, values in sample.columns.items():
        if name in (ROUTES, NUM_KEPT):
            rows[name] = torch.from_numpy(np.array(values))
        else:
            rows[name] = torch.as_tensor(values, dtype=torch.float32).clone()
    rows["tokens"] = torch.as_tensor(sample.tokens, dtype=torch.int32).clone()
    rows["trained"] = torch.as_tensor(sample.trained, dtype=torch.bool).clone()
    for name, row in rows.items():
        if len(row) != len(sample.tokens):
            raise UserError(f"A sample has {len(sample.tokens)} tokens, and {len(row)} values of `{name}`.")
    return rows


def _is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is on the CPU and has no gradient, so that a loop over its samples is cheap."""
    return tensor.is_cpu and not tensor.requires_grad


def _as_array(tensor: Tensor | None) -> np.ndarray | Tensor | None:
    """Return a tensor as an array, if NumPy can hold it."""
    if tensor is None or not _is_plain(tensor) or tensor.dtype == torch.bfloat16:
        return tensor
    return tensor.numpy()


def _as_tensor(values: Any) -> Any:
    """Undo `_as_array`. This copies, because Ray's arrays are read-only."""
    return torch.from_numpy(values.copy()) if isinstance(values, np.ndarray) else values


def _unpickled(
    lengths: Any, columns: dict[str, Any], scalars: dict[str, Any], media: dict[int, Any], kept_tokens: Any, hints: Any
) -> Batch:
    columns = {name: _as_tensor(column) for name, column in columns.items()}
    scalars = {name: _as_tensor(scalar) for name, scalar in scalars.items()}
    return Batch(_as_tensor(lengths), columns, scalars, media, _as_tensor(kept_tokens), hints)


def ragged_indices(starts: Tensor, lengths: Tensor) -> Tensor:
    """Return the indices of these ranges, end to end."""
    starts_in_result = lengths.cumsum(0) - lengths
    return torch.arange(int(lengths.sum())) + (starts - starts_in_result).repeat_interleave(lengths)

"""Tokenised rows as batches, with the initial model's log-probs where the loss compares with them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nemo_rl.algorithms.kto import with_mismatches
from nemo_rl.batch import Batch, Hint, Sample
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.display import marked_text
from nemo_rl.data.encoding import TokenSequence, count_sides, fingerprint_of_tokens
from nemo_rl.data.hints import HintWriter
from nemo_rl.data.task import Example
from nemo_rl.data.template import Template
from nemo_rl.tracking.text import abridged

_MEASURED_ROWS = 64


@dataclass(frozen=True)
class Examples:
    """The rows of SFT, DPO, KTO or a reward model, with their tokens. A row may give several samples."""

    records: DiskList[Example]
    sequences: DiskList[list[TokenSequence]]
    hints: HintWriter | None = None  # of a teacher
    mismatch_length: int | None = None  # if set, a batch has KTO's mismatched samples too, of at most so many tokens
    reference: dict[int, Tensor] = field(default_factory=dict)  # the log-probs of trained tokens, by `_group_keys`

    def __len__(self) -> int:
        return len(self.records)

    def select(self, rows: Sequence[int]) -> "Examples":
        return replace(self, records=self.records.select(rows), sequences=self.sequences.select(rows), reference={})

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all tokens, and of which are trained."""
        return fingerprint_of_tokens(self.sequences)

    @property
    def usual_length(self) -> float:
        """The mean number of tokens in a row, estimated from a few evenly spaced ones."""
        rows = range(0, len(self), 1 + len(self) // _MEASURED_ROWS)
        return sum(len(sequence.tokens) for row in rows for sequence in self.sequences[row]) / len(rows)

    def batch(self, rows: Sequence[int]) -> Batch:
        """Return these rows as a batch, with `reference_logprobs` if the run has computed them."""
        batch = self._bare_batch(rows)
        if not self.reference:
            return batch
        logprobs = torch.cat([self.reference[key] for key in self._group_keys(rows)])
        column = torch.zeros(len(batch["tokens"])).masked_scatter(batch["trained"], logprobs)
        return batch.with_columns(reference_logprobs=column)

    def add_reference(self, steps: Iterable[Sequence[int]], logprobs: Callable[[Batch], Tensor]) -> None:
        """Compute the reference's log-probs for the rows of these steps that do not have them yet.

        Each row is computed in the batch in which it first comes up, so that its numbers do not depend on when this is
        called.
        """
        for step in steps:
            groups = list(enumerate(self._group_keys(step)))
            # Mismatched samples run apart from the others, as they do in training, so that both round alike.
            for part in (groups[: len(step)], groups[len(step) :]):
                missing: dict[int, int] = {}  # the first group with each key
                for group, key in part:
                    if key not in self.reference:
                        missing.setdefault(key, group)
                if missing:
                    batch = self._bare_batch(step)
                    batch = batch.select(torch.isin(batch.scalars["group"], torch.tensor(list(missing.values()))))
                    counts = batch.spread(batch.numbered("group")[1])[batch["trained"]].bincount().tolist()
                    self.reference.update(zip(missing, logprobs(batch)[batch["trained"]].split(counts), strict=True))

    def save_reference(self, file: Path, contents: str) -> None:
        """Save the reference's log-probs. `contents` is a hash of the rows and the model."""
        values = list(self.reference.values())
        index = {"rows": torch.tensor(list(self.reference)), "counts": torch.tensor(list(map(len, values)))}
        save_file(index | {f"logprobs of {contents}": torch.cat(values)}, file)

    def load_reference(self, file: Path, contents: str) -> None:
        """Load the saved log-probs, unless the rows or the model have changed. `contents` is a hash of both."""
        saved = load_file(file) if file.exists() else {}
        if (logprobs := saved.get(f"logprobs of {contents}")) is not None:
            pieces = logprobs.clone().split(saved["counts"].tolist())  # not a view of a file that will be removed
            self.reference.update(zip(saved["rows"].tolist(), pieces, strict=True))

    def show(self, template: Template) -> str:
        """Return the first row as the model sees it, with the trained tokens marked."""
        lines = [f"A row ({self.records[0].location}), with what is trained in ⟦ ⟧:"]
        last_of_side = {sequence.side: sequence for sequence in self.sequences[0]}
        for side, sequence in last_of_side.items():
            if name := self.name_of_side(0, side):
                lines.append(f"{name}:")
            lines.append(marked_text(sequence, template, abridged))
        if len(self.sequences[0]) > len(last_of_side):
            lines.append("Its earlier turns are trained in samples of their own, which `nemo-rl data` shows.")
        return "\n".join(lines) + "\n"

    def sides(self, rows: Iterable[int]) -> list[int]:
        """Return the side of each response in these rows."""
        return [side for row in rows for side in {sequence.side for sequence in self.sequences[row]}]

    def count_verdicts(self) -> str:
        """Return how many of KTO's responses are good and how many are bad, as a line to show."""
        good, bad = count_sides(self.sequences)
        return f"Responses: {good:,} good and {bad:,} bad."

    @property
    def has_pairs(self) -> bool:
        """Whether any row has two responses."""
        return sum(count_sides(self.sequences)) > len(self)

    def name_of_side(self, row: int, side: int) -> str:
        """Return what to call a row's samples of this side. A demonstration needs no name."""
        if self.mismatch_length:
            return ("Good", "Bad")[side]
        return ("Chosen", "Rejected")[side] if len(self.records[row].alternatives) > 1 else ""

    def _group_keys(self, rows: Sequence[int]) -> list[int]:
        """Return a number for each group in the batch of these rows, which is the same in any other batch."""
        if not self.mismatch_length or len(rows) == 1:
            return list(rows)
        # The prompt of one row, with the responses of the row before it.
        return [*rows, *(len(self) * (1 + row) + rows[index - 1] for index, row in enumerate(rows))]

    def _bare_batch(self, rows: Sequence[int]) -> Batch:
        samples = []
        for group, row in enumerate(rows):
            hint = self._hint(row)
            for side, tokens, trained in self.sequences[row]:
                mask = np.array(memoryview(trained), dtype=bool)
                episode = 2 * group + side if self.mismatch_length else group
                samples.append(Sample(np.array(tokens), mask, group, episode, scalars={"side": side}, hint=hint))
        batch = Batch.from_samples(samples)
        return with_mismatches(batch, self.mismatch_length) if self.mismatch_length else batch

    def _hint(self, row: int) -> Hint | None:
        """Return a row's hint. A loop's own rows may lack the columns for one."""
        if self.hints and self.hints.has_columns(self.records[row]):
            return self.hints(self.records[row])
        return None

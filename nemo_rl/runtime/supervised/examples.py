"""Tokenised rows as batches, with the initial model's log-probs where the loss compares with them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nemo_rl.batch import Batch, Sample
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.display import marked_text
from nemo_rl.data.encoding import TokenSequence, fingerprint_of_tokens
from nemo_rl.data.task import Example
from nemo_rl.data.template import Template
from nemo_rl.tracking.text import abridged

_MEASURED_ROWS = 64


@dataclass(frozen=True)
class Examples:
    """The rows of SFT, DPO or a reward model, with their tokens. A row may give several samples."""

    records: DiskList[Example]
    sequences: DiskList[list[TokenSequence]]
    reference: dict[int, Tensor] = field(default_factory=dict)  # each row's log-probs, at its trained tokens

    def __len__(self) -> int:
        return len(self.records)

    def select(self, rows: Sequence[int]) -> "Examples":
        return Examples(self.records.select(rows), self.sequences.select(rows))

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
        logprobs = torch.cat([self.reference[row] for row in rows])
        column = torch.zeros(len(batch["tokens"])).masked_scatter(batch["trained"], logprobs)
        return batch.with_columns(reference_logprobs=column)

    def add_reference(self, steps: Iterable[Sequence[int]], logprobs: Callable[[Batch], Tensor]) -> None:
        """Compute the reference's log-probs for the rows of these steps that do not have them yet.

        Each row is computed in the batch in which it first comes up, so that its numbers do not depend on when this is
        called.
        """
        for step in steps:
            if rows := [row for row in dict.fromkeys(step) if row not in self.reference]:
                batch = self._bare_batch(rows)
                counts = batch.spread(batch.scalars["group"])[batch["trained"]].bincount().tolist()
                self.reference.update(zip(rows, logprobs(batch)[batch["trained"]].split(counts), strict=True))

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
            if len(last_of_side) > 1:
                lines.append(("Chosen:", "Rejected:")[side])
            lines.append(marked_text(sequence, template, abridged))
        if len(self.sequences[0]) > len(last_of_side):
            lines.append("Its earlier turns are trained in samples of their own, which `nemo-rl data` shows.")
        return "\n".join(lines) + "\n"

    def _bare_batch(self, rows: Sequence[int]) -> Batch:
        samples = [
            Sample(np.array(tokens), np.array(memoryview(trained), dtype=bool), group, group, scalars={"side": side})
            for group, row in enumerate(rows)
            for side, tokens, trained in self.sequences[row]
        ]
        return Batch.from_samples(samples)

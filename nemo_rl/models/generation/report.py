"""The form in which an engine's worker sends a request's new tokens to the driver."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from nemo_rl.models.generation.interface import Progress


@dataclass
class Report:
    """A request's progress over any number of steps, in arrays, which cost the driver almost nothing to unpickle.

    Attributes:
        tokens: The new tokens.
        logprobs: The log-prob of each.
        finished: Whether the request has ended.
        num_kept: For each token, the number of tokens that it was drawn from, if the engine reports those.
        kept_tokens: Those tokens, end to end.
        routes: The `routes` of each progress that had any.
    """

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("d"))
    finished: bool = False
    num_kept: "array[int]" = field(default_factory=lambda: array("i"))
    kept_tokens: "array[int]" = field(default_factory=lambda: array("i"))
    routes: list[np.ndarray] = field(default_factory=list)

    def add(self, progress: Progress) -> None:
        """Append later progress of the same request."""
        self.tokens.extend(progress.tokens)
        self.logprobs.extend(progress.logprobs)
        self.finished = progress.finished
        for kept in progress.kept:
            self.num_kept.append(len(kept))
            self.kept_tokens.frombytes(kept.astype(np.int32).tobytes())
        if progress.routes is not None:
            self.routes.append(progress.routes.astype(np.int16))

    def pack(self) -> "Report":
        """Join the routes into one array before the report is sent, and return the report."""
        if self.routes:
            self.routes = [np.concatenate(self.routes)]
        return self

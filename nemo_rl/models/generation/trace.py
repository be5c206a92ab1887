"""What the trainer needs, beside a response's tokens, to score them under the distribution that they came from."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Trace:
    """The choices that an engine made on the way to a response. Either part is None if it was not reported.

    Attributes:
        routes: [positions, layers with experts, experts per token], from the prompt's first token on. An entry is an
            expert's index plus 1, in one byte where that fits and otherwise in two. 0 means that it is not known.
        num_kept: For each token of the response, how many tokens `top_p`, `top_k` and `min_p` left to choose from.
        kept_tokens: Those tokens, end to end.
    """

    routes: np.ndarray | None = None
    num_kept: np.ndarray | None = None
    kept_tokens: np.ndarray | None = None

    def of_first(self, length: int) -> "Trace":
        """Return the trace of the response's first tokens. Routes past their end do no harm, and stay."""
        if self.num_kept is None or self.kept_tokens is None:
            return self
        num_kept = self.num_kept[:length]
        return Trace(self.routes, num_kept, self.kept_tokens[: num_kept.sum()])

    def routes_between(self, start: int, stop: int) -> np.ndarray | None:
        """Return a copy of the routes of these positions, with zeros for any that the engine did not report."""
        if self.routes is None:
            return None
        known = self.routes[start:stop]
        return np.pad(known, [(0, stop - start - len(known)), (0, 0), (0, 0)])


class TraceBuilder:
    """Collects the trace of a response, which may take several requests."""

    def __init__(self) -> None:
        self._routes: list[np.ndarray] = []
        self._num_routed = 0
        self._next_position = 0  # of the current request's routes
        self._num_kept = array("i")
        self._kept_tokens = array("i")

    def begin_request(self) -> None:
        """Note that routes will be reported from the prompt's first token again."""
        self._next_position = 0

    def extend(
        self, first_token: int, num_kept: "array[int]", kept_tokens: "array[int]", routes: Sequence[np.ndarray]
    ) -> None:
        """Add the parts of a `Report`. A position keeps its first routes, under which the next token was sampled.

        `first_token` is the index in the response of the report's first token.
        """
        if num_kept:  # nothing was cut off for any earlier token that came without them
            uncut_tokens = first_token - len(self._num_kept)
            self._num_kept += array("i", [0]) * uncut_tokens + num_kept
            self._kept_tokens += kept_tokens
        for piece in routes:
            self._add_routes(piece)

    def _add_routes(self, routes: np.ndarray) -> None:
        already_known = self._num_routed - self._next_position
        new = routes[already_known:]
        self._next_position += len(routes)
        self._num_routed += len(new)
        self._routes.append(new)

    def build(self) -> Trace:
        routes = None
        if self._num_routed:
            routes = np.concatenate(self._routes).astype(np.int16) + 1
            if routes.max() <= np.iinfo(np.uint8).max:
                routes = routes.astype(np.uint8)
        if not self._num_kept:
            return Trace(routes)
        return Trace(routes, np.array(self._num_kept, np.int32), np.array(self._kept_tokens, np.int32))

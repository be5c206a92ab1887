"""Collecting the routes and the sampling masks that vLLM reports for a request.

vLLM's output processor keeps both in lists on the request's state. It hands out routes only when the request finishes,
which one that is interrupted or ends with a stop string never does, and it turns every mask into Python lists, even one
of the whole vocabulary that nobody reads. So we put collectors of our own in place of those lists.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nemo_rl.models.generation.interface import Progress, Sampling


class _Collector:
    """Passes on whatever vLLM appends, and so is always empty when vLLM looks for something to report."""

    def __init__(self, append: Callable[[Any], None]) -> None:
        self.append = append

    def __len__(self) -> int:
        return 0


class RequestTrace:
    """The routes and kept tokens of one request that have not been reported yet.

    Args:
        state: The request's state in vLLM's output processor.
        routed_layers: The decoder layers that have experts, or none if the routes are not wanted.
        with_kept: Whether the kept tokens are wanted.
    """

    def __init__(self, state: Any, routed_layers: Sequence[int], with_kept: bool) -> None:
        self._routed_layers = list(routed_layers)
        self._with_kept = with_kept
        self._routes: list[np.ndarray] = []
        self._kept: list[np.ndarray] = []
        state.routed_experts_chunks = _Collector(self._add_routes)
        state.sampling_mask_chunks = _Collector(self._add_mask)

    def added_to(self, progress: Progress) -> Progress:
        """Add what has been collected since the last call to progress that ends with the newest token."""
        routes = None
        if self._routes:
            routes = np.concatenate(self._routes)[:, self._routed_layers]  # vLLM has zeros for the dense layers
        kept = self._kept
        self._routes = []
        self._kept = []
        return progress._replace(kept=kept, routes=routes)

    def _add_routes(self, routes: np.ndarray) -> None:
        if self._routed_layers:
            self._routes.append(routes)

    def _add_mask(self, mask: Any) -> None:
        if not self._with_kept:
            return
        tokens = mask.token_ids.copy()  # a view would keep the masks of the whole batch in memory
        if mask.offsets is None:
            self._kept.append(tokens)
        else:  # speculative decoding has accepted several tokens
            self._kept += np.split(tokens, mask.offsets[1:-1])


def temperature_and_top_k(sampling: Sampling, vocab_size: int) -> tuple[float, int]:
    """Return the same choice of tokens in the terms that vLLM takes while it returns masks: both must be above 0."""
    if sampling.temperature == 0:
        return 1.0, 1
    return sampling.temperature, sampling.top_k or vocab_size

"""Which tokens of a batch may be computed once for several samples."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch import ROUTES, Batch
from nemo_rl.models.mixing.prefix_tree import before_the_image, shared_length, walk


class Sharing:
    """Tells what the samples of a batch have in common."""

    def __init__(self, batch: Batch) -> None:
        self._keys = [keys.numpy() for keys in sharing_keys(batch)]
        self._tokens = list(batch.rows("tokens"))
        self._trained = [mask.numpy() for mask in batch.rows("trained")]

    def walk(self, samples: Sequence[int]) -> Iterator[tuple[int, int, int]]:
        """Yield (sample, its length, the tokens that it shares with the one before), in depth-first order."""
        for index, shared in walk([self._keys[sample] for sample in samples]):
            yield samples[index], len(self._keys[samples[index]]), shared

    def common_prefix(self, samples: Sequence[int]) -> int:
        """Return the length of the longest prefix of all these samples that can be computed before them.

        It leaves each sample the tokens that predict its trained ones, and at least one token to run.
        """
        prefix = self._keys[samples[0]]
        for sample in samples:
            keys = self._keys[sample]
            length = min(shared_length(prefix, keys), len(keys) - 2)
            trained = np.flatnonzero(self._trained[sample][: length + 1])
            if len(trained):
                length = int(trained[0]) - 1
            if length <= 0:
                return 0
            prefix = prefix[:length]
        return before_the_image(self._tokens[samples[0]].numpy(), len(prefix))


def sharing_keys(batch: Batch) -> tuple[Tensor, ...]:
    """Return a key for each token of each sample. Two samples share as long a prefix as their keys do.

    A key is the token's id. If routes are replayed it also holds a hash of them: where the sampler routed the same
    prompt in two ways, sharing it would make the result depend on which samples run together.
    """
    if ROUTES not in batch.columns:
        return tuple(batch.rows("tokens"))
    routes = [own.numpy() for own in batch.rows(ROUTES)]
    if not routes:
        return ()
    # A random number for each layer and expert. They are summed, as the order of a token's experts does not matter.
    highest = max(int(own.max(initial=0)) for own in routes)
    numbers = np.random.default_rng(0).integers(1 << 62, size=(routes[0].shape[1], highest + 1))
    samples = zip(batch.rows("tokens"), routes, strict=True)
    return tuple(_keys_with_routes(tokens.numpy(), own, numbers) for tokens, own in samples)


def _keys_with_routes(tokens: np.ndarray, routes: np.ndarray, numbers: np.ndarray) -> Tensor:
    """Return one sample's keys: each token's id plus the `numbers` of its experts."""
    keys = tokens.astype(np.int64)
    for layer, of_layer in enumerate(numbers):
        keys += of_layer[routes[:, layer]].sum(1)
    is_patch = tokens < 0
    if is_patch.any():  # an image is shared as a whole or not at all
        continues_an_image = is_patch & (np.diff(tokens, prepend=0) == 0)
        starts = np.flatnonzero(~continues_an_image)
        keys = np.repeat(np.add.reduceat(keys, starts), np.diff(starts, append=len(keys)))
    return torch.from_numpy(keys)

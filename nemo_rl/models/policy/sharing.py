"""Which tokens of a batch may be computed once for several samples."""

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch import ROUTES, Batch


def sharing_keys(batch: Batch) -> tuple[Tensor, ...]:
    """Return a key for each token of each sample. Two samples share as long a prefix as their keys do.

    A key is the token's id. If routes are replayed it also holds a hash of them: where the sampler routed the same
    prompt in two ways, sharing it would make the result depend on which samples run together.
    """
    if ROUTES not in batch.columns:
        return tuple(batch.rows("tokens"))
    tokens = batch["tokens"].numpy()
    routes = batch[ROUTES].numpy()
    # A random number for each layer and expert. They are summed, as the order of a token's experts does not matter.
    numbers = np.random.default_rng(0).integers(1 << 62, size=(routes.shape[1], int(routes.max(initial=0)) + 1))
    keys = tokens.copy()
    for layer, of_layer in enumerate(numbers):
        keys += of_layer[routes[:, layer]].sum(1)
    is_patch = tokens < 0
    if is_patch.any():  # an image is shared as a whole or not at all
        starts = np.flatnonzero(~(is_patch & (tokens == np.roll(tokens, 1))))
        keys = np.repeat(np.add.reduceat(keys, starts), np.diff(starts, append=len(keys)))
    return torch.from_numpy(keys).split(batch.lengths.tolist())

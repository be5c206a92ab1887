"""Counting the work of the models in this process."""

import weakref
from contextlib import contextmanager
from unittest.mock import patch

from torch import nn

from nemo_rl.models import recompute
from nemo_rl.models.generation.builtin import shared_decoder


@contextmanager
def embedded_tokens():
    """Yield a list that gets the number of tokens of each forward pass, in which no rows are padding."""
    counts = []

    def count(module, inputs):
        if isinstance(module, nn.Embedding):
            counts.append(inputs[0].numel())

    with (
        nn.modules.module.register_module_forward_pre_hook(count),
        patch.object(shared_decoder, "fast_row_count", lambda rows: rows),
    ):
        yield counts


def distinct_tokens(sequences):
    """The number of tokens if each distinct prefix is computed once."""
    return len({tuple(tokens[:length]) for tokens in sequences for length in range(1, len(tokens) + 1)})


@contextmanager
def saved_activations():
    """Yield a list that gets the bytes of the activations that autograd holds, whenever it saves another."""
    sizes, storages = [], weakref.WeakSet()
    pack = recompute._pack

    def counting(offload, tensor):
        result = pack(offload, tensor)
        is_weight = any(isinstance(each, nn.Parameter) for each in (tensor, tensor._base))
        if hasattr(result, "__self__") and not is_weight:  # a method of the tensor, which is thus not recomputed
            storages.add(tensor.untyped_storage())
        sizes.append(sum(storage.nbytes() for storage in storages))
        return result

    with patch.object(recompute, "_pack", counting):
        yield sizes

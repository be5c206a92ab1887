"""Counting the work of the models in this process."""

from contextlib import contextmanager

from torch import nn


@contextmanager
def embedded_tokens():
    """Yield a list that gets the number of tokens of each forward pass."""
    counts = []

    def count(module, inputs):
        if isinstance(module, nn.Embedding):
            counts.append(inputs[0].numel())

    with nn.modules.module.register_module_forward_pre_hook(count):
        yield counts


def distinct_tokens(sequences):
    """The number of tokens if each distinct prefix is computed once."""
    return len({tuple(tokens[:length]) for tokens in sequences for length in range(1, len(tokens) + 1)})

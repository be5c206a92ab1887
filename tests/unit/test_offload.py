"""Offloaded tensors really leave their memory, and come back as they were."""

import weakref

import torch

from nemo_rl.models.policy.parking import Parking
from nemo_rl.models.recompute import saving_few_activations


def test_parked_tensors_hold_no_memory_and_their_views_stay_valid():
    buffer = torch.arange(12.0)
    views = [buffer[:4], buffer[4:].view(2, 4)]
    parking = Parking(lambda: views)
    parking.park()
    assert buffer.untyped_storage().nbytes() == 0
    with parking.fetched():
        views[1] += 1
    assert buffer.untyped_storage().nbytes() == 0
    parking.fetch()
    assert buffer.tolist() == [0, 1, 2, 3, *range(5, 13)]


def test_offloaded_activations_are_freed_before_the_backward_pass():
    layer, gradients, kept = torch.nn.Linear(4, 4), [], []
    for offload in (False, True):
        with saving_few_activations(offload):
            hidden = layer(torch.ones(2, 4)).tanh()
            loss, storage = layer(hidden).sum(), weakref.ref(hidden.untyped_storage())
        del hidden
        kept.append(storage() is not None)
        gradients.append(torch.autograd.grad(loss, layer.weight))
    assert kept == [True, False]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)

"""Copying a tensor from the CPU to a worker's device without waiting for the device."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on `device`.

    A plain copy to a GPU first waits for all its queued work, so the CPU could never prepare one micro-batch while the
    GPU runs another. From pinned memory the copy is only queued.
    """
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

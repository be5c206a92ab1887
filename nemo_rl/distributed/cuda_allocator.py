"""Turning the CUDA allocator's expandable segments on and off.

Micro-batches differ in length, which fragments fixed-size segments, so workers use expandable ones. There are two
exceptions. Another process can open expandable segments only through `pidfd_getfd`, which unprivileged containers
forbid. And the allocators that let vLLM and SGLang sleep cannot release them.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nemo_rl.errors import UserError

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads only the first that is set

_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*\w+")
_BACKEND = re.compile(r"backend\s*:\s*\w+")


def use_expandable_segments(device: torch.device) -> None:
    """Turn expandable segments on for this process, unless the user's allocator settings already choose."""
    if not _is_configurable(device):
        return
    settings = _settings()
    if not _EXPANDABLE.search(settings):
        settings = _with_expandable(settings, True)
    _apply_and_export(settings)


def disable_expandable_segments(device: torch.device) -> None:
    """Turn expandable segments off for this process and its children. The user's other settings are kept."""
    if _is_configurable(device):
        _apply_and_export(_with_expandable(_settings(), False))


@contextmanager
def shareable_memory(device: torch.device) -> Iterator[None]:
    """Within the block, allocate memory that another process can open by CUDA IPC.

    torch does not reuse cached expandable blocks while the setting is off.
    """
    settings = _settings()
    if not (_is_configurable(device) and _EXPANDABLE.search(settings)):
        yield
        return
    _apply(_with_expandable(settings, False))
    try:
        yield
    finally:
        _apply(settings)


def with_own_backend(settings: str) -> str:
    """Replace the backend in another process's settings with this one's.

    torch fixes it at import, and rejects any other.
    """
    if not torch.backends.cuda.is_built():
        return settings
    return _BACKEND.sub(f"backend:{torch.cuda.get_allocator_backend()}", settings)


def _is_configurable(device: torch.device) -> bool:
    """Return whether the device's allocator has segments. The backend `cudaMallocAsync` has none."""
    return device.type == "cuda" and "cudaMallocAsync" not in _settings()


def _variable() -> str:
    return next((name for name in VARIABLES if name in os.environ), VARIABLES[0])


def _settings() -> str:
    """Return the allocator's settings.

    The environment variable is the record of them, because vLLM and Megatron read it and torch 2.11 cannot report them.
    """
    settings = os.environ.get(_variable())
    if settings:
        return settings
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):  # the user's program may have set them by a call
        return torch._C._accelerator_getAllocatorSettings()
    return ""


def _with_expandable(settings: str, enabled: bool) -> str:
    """Return the settings with `expandable_segments` set. The others are repeated, since torch resets omitted ones."""
    option = f"expandable_segments:{enabled}"
    if _EXPANDABLE.search(settings):
        return _EXPANDABLE.sub(option, settings)
    others = settings.strip(", ")
    return f"{others},{option}" if others else option


def _apply_and_export(settings: str) -> None:
    _apply(settings)
    os.environ[_variable()] = settings
    for name in VARIABLES:
        if name in os.environ:  # vLLM prefers the variable that torch ignores
            os.environ[name] = settings


def _apply(settings: str) -> None:
    try:
        torch._C._accelerator_setAllocatorSettings(settings)
    except (IndexError, RuntimeError, ValueError) as error:
        raise UserError(f"{_variable()}: {error}") from error

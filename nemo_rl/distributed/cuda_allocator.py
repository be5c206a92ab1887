"""Where torch's CUDA allocator uses expandable segments, and where it must not.

Micro-batches differ in length, which fragments segments of a fixed size, so workers use expandable ones. But another
process can open those only through `pidfd_getfd`, which unprivileged containers forbid, and the allocators that let
vLLM and SGLang sleep cannot release them.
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
    """Turn them on for this process, unless the user's allocator settings say whether to."""
    if not _is_configurable(device):
        return
    settings = _settings()
    if not _EXPANDABLE.search(settings):
        settings = _with_expandable(settings, True)
    _keep(settings)


def disable_expandable_segments(device: torch.device) -> None:
    """Turn them off for this process and those that it starts. The user's other settings stay."""
    if _is_configurable(device):
        _keep(_with_expandable(_settings(), False))


@contextmanager
def shareable_memory(device: torch.device) -> Iterator[None]:
    """Allocate tensors that another process can open by CUDA IPC. torch passes over cached expandable blocks then."""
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
    """Fit another process's settings to this one. torch picks its backend at import, and then asserts on any other."""
    if not torch.backends.cuda.is_built():
        return settings
    return _BACKEND.sub(f"backend:{torch.cuda.get_allocator_backend()}", settings)


def _is_configurable(device: torch.device) -> bool:
    """The backend `cudaMallocAsync` has no segments."""
    return device.type == "cuda" and "cudaMallocAsync" not in _settings()


def _variable() -> str:
    return next((name for name in VARIABLES if name in os.environ), VARIABLES[0])


def _settings() -> str:
    """The variable is their record, because vLLM and Megatron read it and torch 2.11 cannot tell its settings."""
    if settings := os.environ.get(_variable()):
        return settings
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):  # the user's program may have set them by a call
        return torch._C._accelerator_getAllocatorSettings()
    return ""


def _with_expandable(settings: str, enabled: bool) -> str:
    """torch resets some of the settings that a string leaves out, so the others are repeated."""
    option = f"expandable_segments:{enabled}"
    if _EXPANDABLE.search(settings):
        return _EXPANDABLE.sub(option, settings)
    others = settings.strip(", ")
    return f"{others},{option}" if others else option


def _keep(settings: str) -> None:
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

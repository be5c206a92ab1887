"""A plugin under which the real megatron-core runs on CPUs: `plugins=[nemo_rl.cpu_kernels.megatron]`.

Megatron's modules get a `torch` on which CUDA means the CPU. Its arithmetic stays as it is, and so do its
collectives, but for the gather of uneven parts, which NCCL has and gloo lacks. Importing this changes the whole
process for good, so only rehearsals and tests do.
"""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

# The packages of `megatron.core` that the backend uses. They must be imported before their `torch` can be replaced.
_USED = ("models.gpt", "optimizer", "pipeline_parallel", "transformer.moe.moe_layer", "transformer.transformer_block")
_FACTORIES = ("empty", "zeros", "ones", "tensor")

_tensor_type = torch.Tensor.type


class _Overlay:
    """A module with some of its attributes replaced. The module itself stays as it is."""

    def __init__(self, module: ModuleType, **changes: Any) -> None:
        self._module = module
        vars(self).update(changes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stand in for waiting on a GPU. A CPU has finished each operation when it returns."""


def _stream(*args: Any, **kwargs: Any) -> SimpleNamespace:
    """Return a stand-in for a CUDA stream."""
    event = SimpleNamespace(synchronize=_do_nothing)
    return SimpleNamespace(wait_stream=_do_nothing, record_event=lambda: event)


def _on_cpu(factory: Callable[..., Tensor], *args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
    """Make a tensor in ordinary CPU memory, whichever device was asked for."""
    return factory(*args, **kwargs | {"device": "cpu"})


def _type(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Replace `Tensor.type`. Megatron's optimizer tells precisions apart by names such as `torch.cuda.FloatTensor`."""
    result = _tensor_type(tensor, *args, **kwargs)
    caller = sys._getframe(1).f_globals["__name__"]
    if isinstance(result, str) and caller.startswith("megatron.core.optimizer"):
        return result.replace("torch.", "torch.cuda.")
    return result


def _to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """Convert the sizes of an all-to-all, which takes no tensor. Megatron's own function converts only CUDA tensors."""
    if as_numpy and torch.is_tensor(tensor):
        return tensor.numpy()
    return tensor


def _all_gather(parts: list[Tensor], mine: Tensor, group: Any = None) -> None:
    """Gather parts of different sizes, with a broadcast from each rank."""
    parts[torch.distributed.get_rank(group)].copy_(mine)
    for rank, part in enumerate(parts):
        torch.distributed.broadcast(part, group=group, group_src=rank)


def _torch_on_cpu() -> _Overlay:
    """Return the `torch` that Megatron's modules get."""
    cuda = _Overlay(
        torch.cuda,
        synchronize=_do_nothing,
        is_current_stream_capturing=lambda: False,
        current_stream=_stream,
        Stream=_stream,
        stream=lambda stream: contextlib.nullcontext(),
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=torch.get_rng_state,
    )
    return _Overlay(
        torch,
        cuda=cuda,
        distributed=_Overlay(torch.distributed, all_gather=_all_gather),
        device=lambda *args: torch.device("cpu"),
        **{name: partial(_on_cpu, getattr(torch, name)) for name in _FACTORIES},
    )


def _replace(owner: object, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _install() -> None:
    # Megatron compiles some functions as it is imported, and each new length of a row would compile them again.
    with patch.object(torch, "compile", lambda function, **kwargs: function), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(Transformer Engine|Apex).* not installed")  # a CPU has no use for them
        for name in _USED:
            importlib.import_module(f"megatron.core.{name}")
    torch_on_cpu = _torch_on_cpu()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and getattr(module, "torch", None) is torch:
            _replace(module, torch=torch_on_cpu)
    _replace(sys.modules["megatron.core.transformer.moe.token_dispatcher"], maybe_move_tensor_to_cpu=_to_host)
    _replace(
        sys.modules["megatron.core.tensor_parallel.random"],
        _get_cuda_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
    )
    # A tensor's methods cannot be overlaid, so these hold for the whole process. The backend's checks recognise the
    # plugin by `current_device`.
    _replace(torch.cuda, current_device=lambda: "cpu")
    _replace(torch.Tensor, cuda=lambda tensor, *args, **kwargs: tensor, type=_type)


_install()

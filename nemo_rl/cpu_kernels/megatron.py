"""A plugin under which the real megatron-core runs on CPUs: `plugins=[nemo_rl.cpu_kernels.megatron]`.

Megatron's modules get a `torch` on which CUDA means the CPU. Its arithmetic stays as it is, and so do its
collectives, but for the gather of uneven parts, which NCCL has and gloo lacks.
"""

import contextlib
import importlib
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

_USED = ("models.gpt", "optimizer", "pipeline_parallel", "transformer.moe.moe_layer", "transformer.transformer_block")


class _Overlay:
    def __init__(self, module, **changes):
        self._module = module
        vars(self).update(changes)

    def __getattr__(self, name):
        return getattr(self._module, name)


def _nothing(*args, **kwargs):
    return None


def _stream(*args, **kwargs):
    return SimpleNamespace(wait_stream=_nothing, record_event=lambda: SimpleNamespace(synchronize=_nothing))


def _on_cpu(factory, *args, pin_memory=False, **kwargs):
    return factory(*args, **kwargs | {"device": "cpu"})


def _type(tensor, *args, original=torch.Tensor.type, **kwargs):
    """The optimizer tells precisions apart by names such as `torch.cuda.FloatTensor`."""
    result = original(tensor, *args, **kwargs)
    is_asked_by_megatron = sys._getframe(1).f_globals["__name__"].startswith("megatron.core.optimizer")
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and is_asked_by_megatron else result


def _to_host(tensor, as_numpy=False, record_stream=False):
    """Megatron converts only CUDA tensors, and all-to-all takes no tensor as its sizes."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _all_gather(parts, mine, group=None):
    parts[torch.distributed.get_rank(group)].copy_(mine)
    for rank, part in enumerate(parts):
        torch.distributed.broadcast(part, group=group, group_src=rank)


def _install():
    with patch.object(torch, "compile", lambda function, **kwargs: function):  # each new length would compile again
        for name in _USED:
            importlib.import_module(f"megatron.core.{name}")
    cuda = _Overlay(
        torch.cuda,
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
        current_stream=_stream,
        Stream=_stream,
        stream=lambda stream: contextlib.nullcontext(),
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=torch.get_rng_state,
    )
    factories = {name: partial(_on_cpu, getattr(torch, name)) for name in ("empty", "zeros", "ones", "tensor")}
    distributed = _Overlay(torch.distributed, all_gather=_all_gather)
    overlay = _Overlay(torch, cuda=cuda, distributed=distributed, device=lambda *args: torch.device("cpu"), **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and getattr(module, "torch", None) is torch:
            module.torch = overlay
    sys.modules["megatron.core.transformer.moe.token_dispatcher"].maybe_move_tensor_to_cpu = _to_host
    random = sys.modules["megatron.core.tensor_parallel.random"]
    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.type = _type


_install()

"""A `cuda:0` for a machine without one. It changes torch for good, so it needs a process of its own.

Tensors on the CPU stay real. Those on `cuda:0` are torch's fake tensors, which have a shape, a type and a device but no
values, and torch's own rules say which operators may mix the two. Every value that is read from the GPU is 1.
"""

from collections import Counter, defaultdict
from contextlib import contextmanager
from graphlib import TopologicalSorter
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class WrongDevice(RuntimeError):
    """What a real GPU refuses and fake tensors alone would let pass."""


class FakeGpu(FakeTensorMode):
    avoid_device_init = True

    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self.operators = Counter()  # that have run on the GPU, by name
        self.is_capturing = False
        self._is_nested = False

    def dispatch(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._is_nested or func.namespace == "prim":  # a part of another operator, or a tensor's attribute
            return super().dispatch(func, types, args, kwargs)
        if func.overloadpacket in (aten.to, aten.item, aten.is_nonzero):  # inference mode leaves these whole
            with self:
                return func.decompose(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target = torch.device(kwargs["device"]).type if kwargs.get("device") else None
        if target != "cuda" and not any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return func(*args, **kwargs)

        self.operators[str(func.overloadpacket)] += 1
        self._check(func, args, tensors, target)
        if _waits_for_the_gpu(func, args, kwargs, tensors):
            self.operators["waits"] += 1
        if func is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if func is aten.copy_.default and args[0].is_cpu:
            return args[0].fill_(1)
        with self._nested():
            result = super().dispatch(func, types, args, kwargs)
        if isinstance(result, FakeTensor) and result.device.type in ("cpu", "meta"):
            return torch.ones(result.shape, dtype=result.dtype, device=result.device)
        return result

    def _check(self, func, args, tensors, target):
        on_host = [tensor for tensor in tensors if tensor.device.type == "cpu"]
        if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_) and args[0].device.type == "cpu":
            raise WrongDevice(f"{func} indexes a tensor on the CPU with one on the GPU")
        reads = func is aten._local_scalar_dense.default or target == "cpu"
        if self.is_capturing and (reads or any(tensor.dim() for tensor in on_host)):
            raise WrongDevice(f"{func} involves the CPU, so a CUDA graph cannot capture it")

    @contextmanager
    def _nested(self):
        self._is_nested = True
        try:
            yield
        finally:
            self._is_nested = False
            # These hold weak references, and `torch.utils.swap_tensors` refuses a tensor that has any.
            converter = self.fake_tensor_converter.meta_converter
            converter.tensor_memo.clear()
            converter.storage_memo.clear()
            converter.describer.lookup_tensor.clear()
            converter.describer.lookup_storage.clear()


def _waits_for_the_gpu(func, args, kwargs, tensors):
    """Reading a value or a size waits, and so does every copy between devices that does not ask not to."""
    if func in (aten._local_scalar_dense.default, aten.nonzero.default):
        return True
    if func is aten.copy_.default:
        return args[0].device != args[1].device and not (args[2:] or [kwargs.get("non_blocking")])[0]
    if func is aten._to_copy.default:
        return torch.device(kwargs.get("device") or args[0].device) != args[0].device and not kwargs.get("non_blocking")
    return func.overloadpacket in (aten.index, aten.index_put, aten.index_put_) and any(
        tensor.is_cpu and tensor.dim() for tensor in tensors
    )


@contextmanager
def fake_gpu():
    """Let the block use `cuda:0`, and yield the count of the operators that run there."""
    gpu = FakeGpu()

    class Graph:
        def replay(self):
            gpu.operators["replay"] += 1

    def nothing(*args, **kwargs):
        return None

    driver = {
        "_lazy_init": nothing,
        "current_device": lambda: 0,
        "empty_cache": nothing,
        "ipc_collect": nothing,
        "synchronize": nothing,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": nothing,
        "manual_seed_all": nothing,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: gpu.is_capturing,
        "CUDAGraph": Graph,
        "graph": lambda graph, **options: patch.object(gpu, "is_capturing", True),
    }
    with (
        patch.multiple(torch.cuda, **driver),
        patch.object(torch.Tensor, "backward", _backward),
        patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone),
        patch("nemo_rl.models.mixing.varlen.can_use_flash_attention", _flash_attention_fits),
        gpu,
    ):
        yield gpu.operators


def _flash_attention_fits(parameters):
    """torch would ask the driver for the GPU's generation."""
    return parameters.query.dtype in (torch.bfloat16, torch.float16)


@torch.no_grad()
def _backward(root, gradient=None):
    """Run the graph's nodes in order. torch's own engine would ask the driver for a stream."""
    consumers, waiting = {root.grad_fn: []}, [root.grad_fn]
    while waiting:
        node = waiting.pop()
        for source, _ in node.next_functions:
            if source is None:
                continue
            if source not in consumers:
                consumers[source] = []
                waiting.append(source)
            consumers[source].append(node)

    gradients = defaultdict(dict)  # for each node, by the place of its output
    gradients[root.grad_fn][0] = torch.ones_like(root) if gradient is None else gradient
    for node in TopologicalSorter(consumers).static_order():
        received = gradients.pop(node, {})
        inputs = [
            received[place] if place in received else root.new_zeros(output.shape, dtype=output.dtype)
            for place, output in enumerate(node._input_metadata)
        ]
        results = node.apply(*inputs) if isinstance(node, BackwardCFunction) else node(*inputs)
        results = [results] if isinstance(results, torch.Tensor) else list(results or ())
        for (source, place), result in zip(node.next_functions, results, strict=False):
            if source is not None and result is not None:
                _add_gradient(gradients[source], place, result, source._input_metadata[place])


def _add_gradient(sums, place, gradient, output):
    if not gradient.is_cuda and gradient.dim():
        raise WrongDevice("a backward pass returned a gradient on the CPU")
    gradient = gradient.sum_to_size(output.shape).to(output.dtype)
    sums[place] = sums[place] + gradient if place in sums else gradient

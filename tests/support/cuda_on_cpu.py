"""Stand-ins for FlashAttention's kernels and for CUDA graphs, so that the code around them runs on a CPU."""

from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


@contextmanager
def flash_attention():
    """torch's own schema and derivative are used. The mask is as FlashAttention 2 documents it. Yields the calls."""
    calls = []

    def forward(query, key, value, starts_q, starts_k, max_q, max_k, dropout, is_causal, debug, **options):
        for starts, longest, states in [(starts_q, max_q, query), (starts_k, max_k, key)]:
            assert starts.dtype == torch.int32 and starts[-1] == len(states) and starts.diff().max() <= longest
            assert states.dim() == 3 and states.stride(-1) == 1
        calls.append(len(starts_q) - 1)
        return _attend(query, key, value, starts_q, starts_k, is_causal, **options), *torch.zeros(4, 1).clone()

    def backward(
        slope, query, key, value, out, lse, starts_q, starts_k, max_q, max_k, dropout, is_causal, *_, **options
    ):
        with (
            torch.enable_grad(),
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        ):
            inputs = [states.detach().requires_grad_() for states in (query, key, value)]
            return torch.autograd.grad(_attend(*inputs, starts_q, starts_k, is_causal, **options), inputs, slope)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch("nemo_rl.models.attention.tree.has_flash_kernel", return_value=True),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def _attend(query, key, value, starts_q, starts_k, is_causal, scale, window_size_left, window_size_right):
    outputs, right = [], 0 if is_causal else window_size_right
    for ours, theirs in zip(pairwise(starts_q.tolist()), pairwise(starts_k.tolist()), strict=True):
        q, k, v = (s[slice(*span)].transpose(0, 1) for s, span in [(query, ours), (key, theirs), (value, theirs)])
        ahead = torch.arange(k.shape[1]) - (torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1])
        seen = ((ahead <= right) | (right < 0)) & ((-ahead <= window_size_left) | (window_size_left < 0))
        output = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@contextmanager
def cuda_graphs():
    """Yields the graphs that are made."""
    graphs = []

    class Listed(_Graph):
        def __init__(self):
            super().__init__()
            graphs.append(self)

    with patch("torch.cuda.CUDAGraph", Listed), patch("torch.cuda.graph", lambda graph, capture_error_mode: graph):
        yield graphs


class _Graph(TorchDispatchMode):
    """Like the real one, it repeats the same operations on the same memory, and refuses what involves the host."""

    def __init__(self):
        super().__init__()
        self.operations, self.replays = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        on_the_host = {aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten.lift_fresh}
        assert operation.overloadpacket not in on_the_host, f"{operation} cannot be captured"
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operation, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

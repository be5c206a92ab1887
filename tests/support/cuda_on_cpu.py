"""Stand-ins for FlashAttention's kernels and for CUDA graphs, so that the code around them runs on a CPU."""

from contextlib import contextmanager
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
        scores = _scores(query, key, starts_q, starts_k, is_causal, **options)
        output = scores.softmax(-1) @ _by_head(value, query)
        return output.transpose(0, 1).contiguous(), scores.logsumexp(-1), *(torch.zeros(1) for _ in range(3))

    def backward(
        slope, query, key, value, out, lse, starts_q, starts_k, max_q, max_k, dropout, is_causal, *_, **options
    ):
        """Like the kernel, it rebuilds the probabilities from `lse`, and the softmax's derivative from `out`."""
        probs = (_scores(query, key, starts_q, starts_k, is_causal, **options) - lse[..., None]).exp()
        slope, out = slope.transpose(0, 1), out.transpose(0, 1)
        d_scores = options["scale"] * probs * (slope @ _by_head(value, query).mT - (slope * out).sum(-1, keepdim=True))
        d_key, d_value = (
            each.unflatten(0, (key.shape[1], -1)).sum(1)
            for each in (d_scores.mT @ _by_head(query, query), probs.mT @ slope)
        )
        return tuple(each.transpose(0, 1) for each in (d_scores @ _by_head(key, query), d_key, d_value))

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch("nemo_rl.models.mixing.tree.has_flash_kernel", return_value=True),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def _by_head(states, query):
    return states.transpose(0, 1).repeat_interleave(query.shape[1] // states.shape[1], 0)


def _scores(query, key, starts_q, starts_k, is_causal, scale, window_size_left, window_size_right):
    masks, right = [], 0 if is_causal else window_size_right
    for queries, keys in zip(starts_q.diff().tolist(), starts_k.diff().tolist(), strict=True):
        ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + keys - queries)
        masks.append(((ahead <= right) | (right < 0)) & ((-ahead <= window_size_left) | (window_size_left < 0)))
    scores = scale * _by_head(query, query) @ _by_head(key, query).mT
    return scores.masked_fill(~torch.block_diag(*masks), -torch.inf)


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
        if self.replays == 1:  # a real capture runs nothing, and this one has already had the first replay's effects
            return
        for operation, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

"""Attention over a prefix tree in one call of torch's variable-length FlashAttention."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from nemo_rl.models.mixing.interface import AttentionRule
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.recompute import rebuilder, recomputed_by
from nemo_rl.upload import upload


def has_flash_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether FlashAttention takes these [tokens, heads, size] states.

    It needs an Ampere or later GPU, half precision and a common head size.
    """
    if not query.is_cuda or query.shape[-1] % 8:
        return False
    grouped = query.shape[1] != key.shape[1]
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, grouped))


class VarlenAttention:
    """Treats each branch of the tree as one sequence, whose queries are the branch and whose keys are its whole path.

    The queries are then the last of the keys, which is how the kernel aligns its causal mask. Under chunked attention,
    each chunk of a branch is a sequence of its own.
    """

    def __init__(self, tree: PrefixTree, chunk: int, device: torch.device) -> None:
        keys = []
        query_lengths = []
        for sequence, length in tree.branches:
            path = tree.whole.paths[sequence]
            shared = len(path) - length
            step = chunk or len(path)
            for start in range(shared - shared % step, len(path), step):
                keys.append(path[start : start + step])
                query_lengths.append(len(keys[-1]) - max(0, shared - start))
        lengths = (query_lengths, [len(each) for each in keys])
        self._paths = upload(torch.cat(keys), device)
        self._is_shared = not torch.equal(torch.cat(keys), torch.arange(len(tree.whole.tokens)))
        self._starts = [upload(torch.tensor([0, *accumulate(each)], dtype=torch.int32), device) for each in lengths]
        self._longest = [max(2, *each) for each in lengths]  # at 1, the kernel takes a code path for decoding

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Attend. All tensors are [tokens, heads, size]. The kernel cannot cap scores or let a patch see ahead."""
        window = rule.visibility.window
        settings = {
            "cum_seq_q": self._starts[0],
            "cum_seq_k": self._starts[1],
            "max_q": self._longest[0],
            "max_k": self._longest[1],
            "dropout_p": 0.0,
            "is_causal": not window,
            "scale": rule.scale,
            "window_size_left": window - 1,  # -1 is unbounded
            "window_size_right": 0,
        }
        key = self._along_paths(key)
        value = self._along_paths(value)
        if rule.sinks is not None:
            return _FlashWithSinks.apply(query, key, value, rule.sinks, settings)
        # torch.nn.attention.varlen wraps this operator, but how it takes grouped heads varies with the release.
        return torch.ops.aten._flash_attention_forward(query, key, value, return_debug_mask=False, **settings)[0]

    def _along_paths(self, states: Tensor) -> Tensor:
        """Copy shared keys or values into each path.

        The backward pass gathers them again, so the copies are not kept.
        """
        if not self._is_shared:
            return states
        copies = states.float().index_select(0, self._paths).to(states.dtype)  # so that their gradients add up in fp32
        original = rebuilder(states)
        return recomputed_by(copies, lambda: original().index_select(0, self._paths))


class _FlashWithSinks(torch.autograd.Function):
    """FlashAttention with a sink in each head's softmax.

    A sink only adds to the softmax's denominator. The backward kernel rebuilds the probabilities from the logarithm of
    that denominator, so it gives the right gradients once it gets the one that includes the sink.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, settings: dict[str, Any]) -> Tensor:
        output, log_sum, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, return_debug_mask=False, **settings
        )
        log_total = torch.logaddexp(log_sum, sinks.float()[:, None])  # [heads, tokens]
        output *= (log_sum - log_total).exp().T[..., None]
        ctx.save_for_backward(query, key, value, output, log_total, sinks)
        ctx.settings = settings | {"rng_state": rng_state, "unused": unused}
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_total, sinks = ctx.saved_tensors
        gradients = torch.ops.aten._flash_attention_backward(
            d_output.contiguous(), query, key, value, output, log_total, **ctx.settings
        )
        sink_probs = (sinks.float()[:, None] - log_total).exp()
        d_sinks = -(sink_probs * (d_output * output).sum(-1, dtype=torch.float32).T).sum(1)
        return *gradients, d_sinks, None

"""Attention over a prefix tree in one call of torch's variable-length FlashAttention."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from nemo_rl.models.attention.prefix_tree import PrefixTree
from nemo_rl.models.recompute import recomputed_by


def has_flash_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether FlashAttention takes these [1, heads, tokens, size] states.

    It needs an Ampere or later GPU, half precision and a common head size.
    """
    grouped = query.shape[1] != key.shape[1]
    is_aligned = query.is_cuda and query.shape[-1] % 8 == 0
    return is_aligned and can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, grouped))


class VarlenAttention:
    """Treats each branch of the tree as one sequence, whose queries are the branch and whose keys are its whole path.

    The queries are then the last of the keys, which is how the kernel aligns its causal mask.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        paths = [tree.paths[sequence] for sequence, _ in tree.branches]
        query_lengths = [length for _, length in tree.branches]
        key_lengths = [len(path) for path in paths]
        lengths = (query_lengths, key_lengths)
        self._paths = torch.cat(paths).to(device)
        self._starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in lengths]
        self._longest = [max(2, *each) for each in lengths]  # at 1, the kernel takes a code path for decoding

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """Attend. All tensors are [tokens, heads, size]."""
        # torch.nn.attention.varlen wraps this operator, but how it takes grouped heads varies with the release.
        output, *_ = torch.ops.aten._flash_attention_forward(
            query,
            self._along_paths(key),
            self._along_paths(value),
            *self._starts,
            *self._longest,
            dropout_p=0.0,
            is_causal=not window,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1,  # -1 is unbounded
            window_size_right=0,
        )
        return output

    def _along_paths(self, states: Tensor) -> Tensor:
        """Copy shared keys or values into each path.

        The backward pass gathers them again, so the copies are not kept.
        """
        if len(self._paths) == len(states):
            return states
        copies = states.float().index_select(0, self._paths).to(states.dtype)  # so that their gradients add up in fp32
        return recomputed_by(copies, partial(states.detach().index_select, 0, self._paths))

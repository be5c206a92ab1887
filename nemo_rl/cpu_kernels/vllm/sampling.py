"""The sampler's Triton kernels. Triton's interpreter can run them too, but takes a second for each token.

Each function takes the arguments of the kernel that it replaces, in the same order.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.sample.ops import topk_topp_sampler


def install() -> None:
    """Put these kernels in place of vLLM's, and have it use its own PyTorch code for top-k and top-p."""
    kernels = {
        "gumbel._gumbel_sample_kernel": sample,
        "gumbel._gumbel_combine_kernel": combine_blocks,
        "gumbel._temperature_kernel": apply_temperature,
        "logprob._topk_log_softmax_kernel": logprobs,
        "logprob._ranks_kernel": ranks,
        "output._compact_sampling_mask_kernel": sampling_masks,
    }
    register_kernels({f"vllm.v1.worker.gpu.sample.{name}": kernel for name, kernel in kernels.items()})
    topk_topp_sampler.HAS_TRITON = False


def sample(chosen: Tensor, *arguments: Any, APPLY_TEMPERATURE: bool, **_: Any) -> None:
    """Draw a token for each row by the Gumbel trick, with noise that the request's seed and the position decide."""
    logits_cache = arguments[3]
    logits = arguments[10]
    bias = arguments[12]
    requests, seeds, positions, temperatures = arguments[14:18]
    if logits_cache is not None or bias is not None:
        raise NotImplementedError("the CPU kernels for vLLM cannot sample for speculative decoding")
    for row, request in enumerate(requests.tolist()):
        scores = logits[row].float()
        temperature = float(temperatures[request]) if request >= 0 else 0.0
        if temperature:
            if APPLY_TEMPERATURE:
                scores = scores / temperature
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[row]))) % 2**63)
            scores = scores - torch.empty_like(scores).exponential_(generator=generator).log()
        chosen[row] = scores.argmax()


def combine_blocks(
    chosen: Tensor, _stride: int, _maxima: Tensor, _maxima_stride: int, sampled: Tensor, *_: Any, **__: Any
) -> None:
    """Take each row's token from its first block of the vocabulary, since `sample` wrote it to every block."""
    sampled.copy_(chosen[:, 0])


def apply_temperature(logits: Tensor, _stride: int, requests: Tensor, temperatures: Tensor, *_: Any, **__: Any) -> None:
    """Divide each row by its request's temperature, unless the request is greedy."""
    own = temperatures[requests.long()]
    logits.div_(torch.where(own == 0, 1.0, own)[:, None])


def logprobs(out: Tensor, logits: Tensor, _stride: int, tokens: Tensor, *_: Any, **__: Any) -> None:
    """Write the log-probs of each row's `tokens`."""
    out.copy_(logits.float().log_softmax(-1).gather(1, tokens))


def ranks(out: Tensor, logits: Tensor, _stride: int, tokens: Tensor, *_: Any, **__: Any) -> None:
    """Write the rank of each row's token, which is 1 for the most likely."""
    out.copy_((logits >= logits.gather(1, tokens.long().view(-1, 1))).sum(1))


def sampling_masks(logits: Tensor, *arguments: Any, ROWS_PER_REQUEST: int, **_: Any) -> None:
    """Write the tokens that each row was drawn from: their number, as many as fit, and a bit for every token."""
    first_rows, num_sampled, tokens, _stride, bits, _bits_stride, counts = arguments[2:9]
    counts.zero_()
    for request, count in enumerate(num_sampled.tolist()):
        for slot in range(count):
            row = request * ROWS_PER_REQUEST + slot
            is_kept = logits[first_rows[request] + slot].isfinite()
            kept = is_kept.nonzero()[: tokens.shape[1], 0]
            tokens[row, : len(kept)] = kept
            bits[row] = torch.from_numpy(np.packbits(is_kept.numpy(), bitorder="little"))
            counts[row] = is_kept.sum()

"""From hidden states to per-token outputs, without ever holding all the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.huggingface import LogitTransform

# Logits held at a time: enough rows to keep the matrix product efficient.
_CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 28}


class VocabularyReduction(torch.autograd.Function):
    """(log-probs of the targets, entropies). The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        temperature: float,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        for rows in _chunks(hidden, weight):
            every = transform(F.linear(hidden[rows], weight, bias), temperature).log_softmax(-1)
            logprobs[rows] = every.gather(1, targets[rows, None])[:, 0]
            if with_entropy:
                entropy[rows] = -every.exp().mul_(every).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.settings = transform, temperature, with_entropy
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        transform, temperature, with_entropy = ctx.settings
        d_hidden = torch.empty_like(hidden)
        d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if is_trained else None
            for tensor, is_trained in zip((weight, bias), ctx.needs_input_grad[1:], strict=False)
        )
        for rows in _chunks(hidden, weight):
            raw = F.linear(hidden[rows], weight, bias).requires_grad_()
            with torch.enable_grad():
                logits = transform(raw, temperature)
            # d log p[target] = one_hot - p, and d entropy = -p (log p + entropy).
            slope = d_logprobs[rows, None]
            if with_entropy:
                slope = logits.log_softmax(-1).add_(entropy[rows, None]).mul_(d_entropy[rows, None]).add_(slope)
            d_logits = logits.softmax(-1).mul_(-slope).scatter_add_(1, targets[rows, None], d_logprobs[rows, None])
            (d_raw,) = torch.autograd.grad(logits, raw, d_logits)
            d_hidden[rows] = d_raw @ weight
            if d_weight is not None and weight.dtype == torch.float32:
                d_weight.addmm_(d_raw.T, hidden[rows])
            elif d_weight is not None:
                d_weight += d_raw.T @ hidden[rows]
            if d_bias is not None:
                d_bias += d_raw.sum(0, dtype=torch.float32)
        return d_hidden, d_weight, d_bias, None, None, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(128, _CHUNK_LOGITS[hidden.device.type] // len(weight))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]

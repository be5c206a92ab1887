"""From hidden states to log-probs and entropies, without ever holding all the logits."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.huggingface import LogitTransform
from nemo_rl.models.policy.collectives import Group, all_gather, size, sum_parts

# Logits held at a time: enough rows to keep the matrix product efficient.
CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 28}


class Vocabulary(NamedTuple):
    transform: LogitTransform
    temperature: float
    with_entropy: bool
    group: Group  # whose ranks each hold some rows of the head


class VocabularyReduction(torch.autograd.Function):
    """(log-probs of the targets, entropies). The backward pass computes each chunk's logits again.

    A rank takes the softmax over its own rows, and `log_share` is the log of the probability that they hold together.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, vocabulary: Vocabulary
    ) -> tuple[Tensor, Tensor]:
        transform, temperature, with_entropy, group = ctx.vocabulary = vocabulary
        is_ours, targets = (targets >= 0) & (targets < len(weight)), targets.clamp(0, len(weight) - 1)
        logprobs, entropy, log_sum = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(3))
        for rows in chunks(hidden, weight):
            logits = transform(F.linear(hidden[rows], weight, bias), temperature)
            every = logits.log_softmax(-1)
            logprobs[rows] = every.gather(1, targets[rows, None])[:, 0]
            if size(group) > 1:
                log_sum[rows] = logits.logsumexp(-1)
            if with_entropy:
                entropy[rows] = -every.exp().mul_(every).sum(-1)
        log_share = log_sum - all_gather(log_sum[None], group).logsumexp(0)
        logprobs = sum_parts((logprobs + log_share) * is_ours, group)
        entropy = sum_parts((entropy - log_share) * log_share.exp(), group)
        ctx.save_for_backward(hidden, weight, bias, targets, is_ours, log_share, entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, is_ours, log_share, entropy = ctx.saved_tensors
        transform, temperature, with_entropy, _ = ctx.vocabulary
        d_hidden, d_targets = torch.empty_like(hidden), d_logprobs * is_ours
        d_logprobs, d_entropy, entropy = d_logprobs * log_share.exp(), d_entropy * log_share.exp(), entropy + log_share
        d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if is_trained else None
            for tensor, is_trained in zip((weight, bias), ctx.needs_input_grad[1:], strict=False)
        )
        for rows in chunks(hidden, weight):
            raw = F.linear(hidden[rows], weight, bias).requires_grad_()
            with torch.enable_grad():
                logits = transform(raw, temperature)
            # d log p[target] = one_hot - p, and d entropy = -p (log p + entropy).
            slope = d_logprobs[rows, None]
            if with_entropy:
                slope = logits.log_softmax(-1).add_(entropy[rows, None]).mul_(d_entropy[rows, None]).add_(slope)
            d_logits = logits.softmax(-1).mul_(-slope).scatter_add_(1, targets[rows, None], d_targets[rows, None])
            (d_raw,) = torch.autograd.grad(logits, raw, d_logits)
            d_hidden[rows] = d_raw @ weight
            if d_weight is not None and weight.dtype == torch.float32:
                d_weight.addmm_(d_raw.T, hidden[rows])
            elif d_weight is not None:
                d_weight += d_raw.T @ hidden[rows]
            if d_bias is not None:
                d_bias += d_raw.sum(0, dtype=torch.float32)
        return d_hidden, d_weight, d_bias, None, None


def chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(128, CHUNK_LOGITS[hidden.device.type] // len(weight))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]

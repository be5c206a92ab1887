"""From hidden states to log-probs and entropies, without ever holding all the logits.

The vocabulary goes by in blocks, each against all tokens, so that each row of the head's gradient is written once.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.huggingface import LogitTransform
from nemo_rl.models.policy.collectives import Group, all_gather, sum_parts

BLOCK_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 28}  # held at a time. A CPU's stay in its cache
FUSED_FROM = {"cuda": 1 << 24}  # logits in a block that repay compiling. A CPU never waits for a compiler
_ALIGNMENT = 512  # of a block's width


class Vocabulary(NamedTuple):
    transform: LogitTransform
    temperature: float
    with_entropy: bool
    group: Group  # whose ranks each hold some rows of the head


class VocabularyReduction(torch.autograd.Function):
    """(log-probs of the targets, entropies). The backward pass computes each block's logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, vocabulary: Vocabulary
    ) -> tuple[Tensor, Tensor]:
        transform, temperature, with_entropy, group = ctx.vocabulary = vocabulary
        chosen = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        sums: list[Tensor] = []
        for block in _blocks(hidden, weight):
            raw, (columns, is_inside) = _project(hidden, weight, bias, block), _find(targets, block)
            chosen += transform(raw.gather(1, columns), temperature) * is_inside
            sums = [_merge(torch.stack([*sums, _sum_up(raw, transform, temperature, with_entropy)]))]
        top, total, moment = _merge(all_gather(torch.stack(sums), group))
        log_total = total.log()
        entropy = log_total - moment / total
        ctx.save_for_backward(hidden, weight, bias, targets, top, log_total, entropy)
        return (sum_parts(chosen, group) - top - log_total)[:, 0], entropy[:, 0]

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, top, log_total, entropy = ctx.saved_tensors
        transform, temperature, with_entropy, _ = ctx.vocabulary
        d_logprobs, d_entropy, share = d_logprobs[:, None], d_entropy[:, None], -(-log_total).exp()
        # d log p[target] = one_hot - p, and d entropy = -p (log p + entropy).
        offset, gain = share * d_logprobs, share * d_entropy if with_entropy else None
        line = _Line(top, offset if gain is None else offset + gain * (entropy - log_total), gain)
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight, d_bias = (
            torch.empty_like(tensor) if is_trained else None
            for tensor, is_trained in zip((weight, bias), ctx.needs_input_grad[1:], strict=False)
        )
        for block in _blocks(hidden, weight):
            raw, (columns, is_inside) = _project(hidden, weight, bias, block), _find(targets, block)
            at_targets = _slopes(raw.gather(1, columns), transform, temperature, line, d_logprobs * is_inside)
            d_raw = _slopes(raw, transform, temperature, line).scatter_(1, columns, at_targets)
            d_hidden += d_raw @ weight[block]
            if d_weight is not None:
                torch.mm(d_raw.T, hidden, out=d_weight[block])
            if d_bias is not None:
                d_bias[block] = d_raw.sum(0)
        return d_hidden, d_weight, d_bias, None, None


def block_width(tokens: int, device: torch.device) -> int:
    return _ALIGNMENT * max(1, BLOCK_LOGITS[device.type] // (_ALIGNMENT * max(512, tokens)))


def _blocks(hidden: Tensor, weight: Tensor) -> list[slice]:
    width = block_width(len(hidden), hidden.device)
    return [slice(start, min(start + width, len(weight))) for start in range(0, len(weight), width)]


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, block: slice) -> Tensor:
    return F.linear(hidden, weight[block], None if bias is None else bias[block])


def _find(targets: Tensor, block: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the block, or else any, and whether it has one."""
    nearest = targets[:, None].clamp(block.start, block.stop - 1)
    return nearest - block.start, nearest == targets[:, None]


def _fused(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiled, it reads the logits as they are and makes no copy in fp32."""
    compiled = cache(lambda: torch.compile(function, dynamic=True))

    @wraps(function)
    def choose(raw: Tensor, *args: Any) -> Tensor:
        return (compiled() if raw.numel() >= FUSED_FROM.get(raw.device.type, torch.inf) else function)(raw, *args)

    return choose


@_fused
def _sum_up(raw: Tensor, transform: LogitTransform, temperature: float, with_entropy: bool) -> Tensor:
    """For each token: its largest logit, Σ exp(x) and Σ x exp(x), where x is a logit less the largest."""
    logits = transform(raw, temperature)
    top = logits.amax(1, keepdim=True)
    shifted = logits.sub_(top)
    odds = shifted.exp() if with_entropy else shifted.exp_()
    moment = (odds * shifted).sum(1, keepdim=True) if with_entropy else torch.zeros_like(top)
    return torch.stack([top, odds.sum(1, keepdim=True), moment])


def _merge(parts: Tensor) -> Tensor:
    """Those sums over the whole, from those over its blocks or ranks."""
    tops, totals, moments = parts.unbind(1)
    shifts = tops - (top := tops.amax(0))
    return torch.stack([top, (shifts.exp() * totals).sum(0), (shifts.exp() * (moments + shifts * totals)).sum(0)])


class _Line(NamedTuple):
    """The loss's slope at a logit is exp(x) (offset + gain x), with x as above."""

    top: Tensor
    offset: Tensor
    gain: Tensor | None


@_fused
def _slopes(
    raw: Tensor, transform: LogitTransform, temperature: float, line: _Line, own: Tensor | None = None
) -> Tensor:
    """A target has a slope of its `own` too. That nearly cancels the other, so they are added before rounding."""
    logits = transform(raw, temperature)
    inner = transform.slope(logits, temperature)
    shifted = logits.sub_(line.top)
    factor = (line.offset if line.gain is None else line.offset + line.gain * shifted) * inner
    slopes = shifted.exp_().mul_(factor)
    return (slopes if own is None else slopes + own * inner).to(raw.dtype)

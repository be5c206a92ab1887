"""Log-probs and entropies from hidden states, computed without holding the full logits.

The vocabulary is processed in blocks, each against all tokens, so each row of the head's gradient is written once.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.huggingface import LogitTransform
from nemo_rl.models.policy.collectives import Group, all_gather, sum_parts

BLOCK_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 28}  # logits held at a time; on a CPU they fit in its cache
KEPT_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 29}  # the most that the backward pass does not compute again
FUSED_FROM = {"cuda": 1 << 24}  # the block size from which compiling pays off; a CPU never compiles
_ALIGNMENT = 512  # a block's width is a multiple of this
_ROUNDING = 1e-5  # by which compiled and plain code may differ on one logit
_EXCLUDED_LOGIT = -1e20  # finite, so that a block without a kept token still has statistics


class KeptTokens(NamedTuple):
    """The part of the vocabulary that each target was sampled from, as pairs of a target's index and a token."""

    rows: Tensor
    tokens: Tensor
    is_cut: Tensor  # for each target. One without pairs has the whole vocabulary.

    def excluded(self, block: slice) -> Tensor:
        """Return which of a block's logits lie outside their row's part."""
        width = block.stop - block.start
        columns = (self.tokens - block.start).clamp(-1, width) + 1  # those of other blocks go to two spare columns
        excluded = self.is_cut[:, None].repeat(1, width + 2)
        return excluded.index_put_((self.rows, columns), excluded.new_zeros(()))[:, 1:-1]


class Vocabulary(NamedTuple):
    """The settings of a `VocabularyReduction`."""

    transform: LogitTransform
    temperature: float
    with_entropy: bool
    group: Group  # the tensor-parallel ranks, which each hold some rows of the head
    kept: KeptTokens | None = None  # if set, the softmax is over these tokens alone
    keeps_logits: bool = False  # whether up to `KEPT_LOGITS` of them wait for the backward pass
    with_greedy: bool = False  # whether a third result says if each target has the largest logit

    def excluded(self, block: slice) -> Tensor | None:
        return self.kept.excluded(block) if self.kept else None


class VocabularyReduction(torch.autograd.Function):
    """Computes (log-probs of the targets, entropies). The backward pass recomputes the logits that were not kept."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, vocabulary: Vocabulary
    ) -> tuple[Tensor, ...]:
        ctx.vocabulary = vocabulary
        transform, temperature, with_entropy, group, *_ = vocabulary
        room = KEPT_LOGITS[hidden.device.type] if vocabulary.keeps_logits else 0
        ctx.logits = {}
        chosen = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        sums: list[Tensor] = []
        for block in _blocks(hidden, weight):
            raw = _project(hidden, weight, bias, block)
            columns, is_inside = _target_columns(targets, block)
            chosen += transform(raw.gather(1, columns), temperature) * is_inside
            if raw.numel() < room:
                room -= raw.numel()
                ctx.logits[block.start] = raw.clone() if raw.dtype == torch.float32 else raw  # fp32 changes in place
            block_sums = _softmax_statistics(raw, transform, temperature, with_entropy, vocabulary.excluded(block))
            sums = [_merge_statistics(torch.stack([*sums, block_sums]))]
        max_logit, total, moment = _merge_statistics(all_gather(torch.stack(sums), group))
        log_total = total.log()
        entropy = log_total - moment / total
        ctx.save_for_backward(hidden, weight, bias, targets, max_logit, log_total, entropy)
        gap = sum_parts(chosen, group) - max_logit
        results = (gap - log_total)[:, 0], entropy[:, 0]
        if vocabulary.with_greedy:
            return *results, (gap[:, 0] > -_ROUNDING).float()
        return results

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor, *d_greedy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, max_logit, log_total, entropy = ctx.saved_tensors
        transform, temperature, with_entropy, *_ = ctx.vocabulary
        d_logprobs = d_logprobs[:, None]
        d_entropy = d_entropy[:, None]
        share = -(-log_total).exp()
        # d log p[target] = one_hot - p, and d entropy = -p (log p + entropy).
        offset = share * d_logprobs
        gain = None
        if with_entropy:
            gain = share * d_entropy
            offset = offset + gain * (entropy - log_total)
        coefficients = _GradientCoefficients(max_logit, offset, gain)
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight, d_bias = (
            torch.empty_like(tensor) if is_trained else None
            for tensor, is_trained in zip((weight, bias), ctx.needs_input_grad[1:], strict=False)
        )
        for block in _blocks(hidden, weight):
            raw = ctx.logits.pop(block.start) if block.start in ctx.logits else _project(hidden, weight, bias, block)
            columns, is_inside = _target_columns(targets, block)
            at_targets = _logit_gradients(
                raw.gather(1, columns), transform, temperature, coefficients, d_logprobs * is_inside
            )
            d_raw = _logit_gradients(raw, transform, temperature, coefficients).scatter_(1, columns, at_targets)
            if (excluded := ctx.vocabulary.excluded(block)) is not None:
                d_raw.masked_fill_(excluded, 0)
            d_hidden += d_raw @ weight[block]
            if d_weight is not None:
                torch.mm(d_raw.T, hidden, out=d_weight[block])
            if d_bias is not None:
                d_bias[block] = d_raw.sum(0)
        return d_hidden, d_weight, d_bias, None, None


def block_width(tokens: int, device: torch.device) -> int:
    """Return how many vocabulary entries one block holds."""
    return _ALIGNMENT * max(1, BLOCK_LOGITS[device.type] // (_ALIGNMENT * max(512, tokens)))


def _blocks(hidden: Tensor, weight: Tensor) -> list[slice]:
    width = block_width(len(hidden), hidden.device)
    return [slice(start, min(start + width, len(weight))) for start in range(0, len(weight), width)]


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, block: slice) -> Tensor:
    return F.linear(hidden, weight[block], None if bias is None else bias[block])


def _target_columns(targets: Tensor, block: slice) -> tuple[Tensor, Tensor]:
    """Return each target's column in the block, and whether it is in the block. If not, the column is arbitrary."""
    nearest = targets[:, None].clamp(block.start, block.stop - 1)
    return nearest - block.start, nearest == targets[:, None]


def _compiled_if_large(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile a function for large inputs, where that avoids an fp32 copy of the logits."""
    compiled = cache(lambda: torch.compile(function, dynamic=True))

    @wraps(function)
    def choose(raw: Tensor, *args: Any) -> Tensor:
        if raw.numel() >= FUSED_FROM.get(raw.device.type, torch.inf):
            return compiled()(raw, *args)
        return function(raw, *args)

    return choose


@_compiled_if_large
def _softmax_statistics(
    raw: Tensor, transform: LogitTransform, temperature: float, with_entropy: bool, excluded: Tensor | None
) -> Tensor:
    """Return for each token its largest logit, Σ exp(x) and Σ x exp(x), where x is a logit minus the largest."""
    logits = transform(raw, temperature)
    if excluded is not None:
        logits = logits.masked_fill_(excluded, _EXCLUDED_LOGIT)
    max_logit = logits.amax(1, keepdim=True)
    shifted = logits.sub_(max_logit)
    exponentials = shifted.exp() if with_entropy else shifted.exp_()
    moment = (exponentials * shifted).sum(1, keepdim=True) if with_entropy else torch.zeros_like(max_logit)
    return torch.stack([max_logit, exponentials.sum(1, keepdim=True), moment])


def _merge_statistics(parts: Tensor) -> Tensor:
    """Combine the softmax statistics of several blocks or ranks."""
    max_logits, totals, moments = parts.unbind(1)
    max_logit = max_logits.amax(0)
    shifts = max_logits - max_logit
    return torch.stack([max_logit, (shifts.exp() * totals).sum(0), (shifts.exp() * (moments + shifts * totals)).sum(0)])


class _GradientCoefficients(NamedTuple):
    """The loss's gradient at a logit is exp(x) (offset + gain x), where x is the logit minus `max_logit`."""

    max_logit: Tensor
    offset: Tensor
    gain: Tensor | None


@_compiled_if_large
def _logit_gradients(
    raw: Tensor,
    transform: LogitTransform,
    temperature: float,
    coefficients: _GradientCoefficients,
    own: Tensor | None = None,
) -> Tensor:
    """Return the loss's gradient with respect to the raw logits.

    `own` is the extra one-hot term of a target's logit. It nearly cancels the rest, so they are added before rounding.
    """
    logits = transform(raw, temperature)
    inner = transform.derivative(logits, temperature)
    shifted = logits.sub_(coefficients.max_logit)
    factor = coefficients.offset
    if coefficients.gain is not None:
        factor = factor + coefficients.gain * shifted
    factor = factor * inner
    gradients = shifted.exp_().mul_(factor)
    if own is not None:
        gradients = gradients + own * inner
    return gradients.to(raw.dtype)

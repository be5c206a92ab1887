"""Sampling tokens from logits: penalties, temperature, min-p, top-k and top-p."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.generation.interface import Request, Sampling

_BLOCK = 128  # tokens in a block of the two-level search in `_draw`


def apply_penalties(logits: Tensor, request: Request, response: list[int]) -> None:
    """Apply the penalties and `min_new_tokens` to one sequence's logits, in place."""
    sampling = request.sampling
    penalty = sampling.repetition_penalty
    if penalty != 1:
        seen = torch.tensor([token for token in {*request.tokens, *response} if token >= 0], device=logits.device)
        logits[seen] *= torch.where(logits[seen] > 0, 1 / penalty, penalty)
    if response and (sampling.presence_penalty or sampling.frequency_penalty):
        seen, counts = torch.tensor(response, device=logits.device).unique(return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if len(response) < sampling.min_new_tokens:
        logits[[token for token in sampling.stop_tokens if token < len(logits)]] = -torch.inf


class Draws(NamedTuple):
    """What was drawn for each row of logits."""

    tokens: list[int]
    logprobs: list[float]
    kept: list[np.ndarray]  # the tokens that each was drawn from, if those were asked for


def sample(logits: Tensor, sampling: Sampling, uniforms: list[float], with_kept: bool = False) -> Draws:
    """Draw a token from each row of logits.

    A row's only randomness is its own number in `uniforms`, from [0, 1). So the rest of the batch cannot change its
    token.
    """
    kept = []
    if sampling.temperature == 0:
        logprobs, tokens = logits.log_softmax(-1).max(-1, keepdim=True)
    else:
        scaled = logits if sampling.temperature == 1 else logits / sampling.temperature
        truncated = _truncate(scaled, sampling)
        if with_kept:
            rows, columns = truncated.isfinite().nonzero().cpu().numpy().T
            kept = np.split(columns.astype(np.int32), np.searchsorted(rows, range(1, len(logits))))
        probabilities = truncated.softmax(-1)
        tokens = _draw(probabilities, torch.tensor(uniforms, dtype=torch.float64, device=logits.device)[:, None])
        logprobs = probabilities.gather(1, tokens).log()
    if not logprobs.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    return Draws(tokens[:, 0].tolist(), logprobs[:, 0].tolist(), kept)


def _draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Sample by inverting the CDF: first choose a block of tokens, then a token in it, which needs far shorter sums."""
    size = probabilities.shape[1]
    if size % _BLOCK:
        probabilities = F.pad(probabilities, (0, -size % _BLOCK))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    block, uniforms = _inverse_cdf(blocks.sum(-1), uniforms)
    within, _ = _inverse_cdf(blocks.take_along_dim(block[..., None], 1)[:, 0], uniforms)
    return (block * _BLOCK + within).clamp_(max=size - 1)


def _inverse_cdf(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry that each uniform number falls into, and its relative position within that entry."""
    bounds = F.pad(masses.cumsum(-1, dtype=torch.float64), (1, 0))
    points = bounds[:, -1:] * uniforms.clamp(max=1 - 1e-15)
    ends = torch.searchsorted(bounds, points, right=True).clamp_(1, masses.shape[1])  # NaNs fall anywhere
    low = bounds.gather(1, ends - 1)
    high = bounds.gather(1, ends)
    return ends - 1, (points - low) / (high - low)


def _truncate(logits: Tensor, sampling: Sampling) -> Tensor:
    """Set the logits that min-p, top-k and top-p exclude to -inf."""
    if sampling.min_p:
        logits = logits.masked_fill(logits < logits.amax(-1, keepdim=True) + math.log(sampling.min_p), -torch.inf)
    if sampling.top_k and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
        beyond[:, 0] = False  # a tiny top_p is 0 in fp32
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits

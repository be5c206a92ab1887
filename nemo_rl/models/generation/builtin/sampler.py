"""From logits to tokens."""

import torch
from torch import Tensor

from nemo_rl.models.generation.interface import Sampling


def sample(logits: Tensor, sampling: Sampling, uniforms: list[float]) -> tuple[list[int], list[float]]:
    """A token and its log-prob for each row. A row's only randomness is its own number in [0, 1), so its
    neighbours do not change what it draws."""
    if sampling.temperature == 0:
        logprobs, tokens = logits.log_softmax(-1).max(-1, keepdim=True)
    else:
        every = _cut_off(logits / sampling.temperature, sampling).log_softmax(-1)
        cumulative = every.exp().cumsum(-1, dtype=torch.float64)
        thresholds = cumulative[:, -1:] * cumulative.new_tensor(uniforms)[:, None]
        tokens = torch.searchsorted(cumulative, thresholds, right=True).clamp_(max=logits.shape[1] - 1)
        logprobs = every.gather(1, tokens)
    if not logprobs.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    return tokens[:, 0].tolist(), logprobs[:, 0].tolist()


def _cut_off(logits: Tensor, sampling: Sampling) -> Tensor:
    if sampling.top_k and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits

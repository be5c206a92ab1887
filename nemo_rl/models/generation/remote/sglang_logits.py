"""Penalties and cut-offs as `Sampling` defines them. This file's text runs inside SGLang, so it imports only torch.

SGLang's own differ: its log-probs ignore the cut-offs, it takes top-p before top-k has renormalised, its repetition
penalty leaves out the prompt, and its minimum length also holds back the model's end tokens.
"""

from typing import Any

import torch
from torch import Tensor


class Reshape:
    """A custom logit processor. SGLang then applies the temperature and samples."""

    supports_uncommitted_output_ids = False  # so that a request's `output_ids` are up to date

    def __call__(self, logits: Tensor, parameters: list[dict[str, Any]]) -> Tensor:
        alike: dict[tuple[Any, ...], list[int]] = {}
        for row, given in enumerate(parameters):
            _penalise(logits[row], given)
            if given["temperature"]:
                alike.setdefault(tuple(given[k] for k in ("temperature", "min_p", "top_k", "top_p")), []).append(row)
        for (temperature, *cut_offs), rows in alike.items():
            chosen = logits[rows]
            logits[rows] = chosen.masked_fill(_cut(chosen / temperature, *cut_offs), -torch.inf)
        return logits


def _penalise(logits: Tensor, given: dict[str, Any]) -> None:
    request, start = given["__req__"], given["prompt_length"]
    prompt, output = request.origin_input_ids, request.output_ids  # a continued request's prompt has some response
    repetition, presence, frequency = (given[f"{kind}_penalty"] for kind in ("repetition", "presence", "frequency"))
    if repetition != 1 or presence or frequency:
        tokens = torch.tensor([*prompt, *output], device=logits.device)
        seen, response = logits[tokens], tokens[start:]
        logits[tokens] = torch.where(seen > 0, seen / repetition, seen * repetition)
        counts = torch.zeros_like(logits).index_add_(0, response, logits.new_ones(len(response)))
        logits -= frequency * counts + presence * (counts > 0)
    if len(prompt) + len(output) - start < given["min_new_tokens"]:
        logits[[token for token in given["stop_tokens"] if token < len(logits)]] = -torch.inf


def _cut(logits: Tensor, min_p: float, top_k: int | None, top_p: float) -> Tensor:
    """Which tokens cannot be drawn."""
    cut = (logits - logits.amax(-1, keepdim=True)).exp() < min_p
    if top_k and top_k < logits.shape[1]:
        cut |= logits < logits.topk(top_k).values[:, -1:]
    if top_p < 1:
        shares, order = logits.masked_fill(cut, -torch.inf).softmax(-1).sort(descending=True)
        cut |= torch.empty_like(cut).scatter_(1, order, shares.cumsum(-1) - shares >= top_p)
    return cut

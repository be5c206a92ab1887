"""A logits processor for SGLang that applies penalties and truncation as `Sampling` defines them.

This file's source is sent to SGLang and runs there, so it may import only torch.

SGLang's own options differ from ours. Its log-probs ignore truncation, it applies top-p without renormalising after
top-k, its repetition penalty leaves out the prompt, and its minimum length also suppresses the model's end tokens.
"""

from typing import Any

import torch
from torch import Tensor


class LogitsProcessor:
    """The logits processor. SGLang applies the temperature after it, and samples."""

    supports_uncommitted_output_ids = False  # so that a request's `output_ids` are up to date

    def __call__(self, logits: Tensor, parameters: list[dict[str, Any]]) -> Tensor:
        batches: dict[tuple[Any, ...], list[int]] = {}
        for row, settings in enumerate(parameters):
            _apply_penalties(logits[row], settings)
            if settings["temperature"]:
                batches.setdefault(tuple(settings[k] for k in ("temperature", "min_p", "top_k", "top_p")), []).append(
                    row
                )
        for (temperature, *truncation), rows in batches.items():
            chosen = logits[rows]
            logits[rows] = chosen.masked_fill(_excluded(chosen / temperature, *truncation), -torch.inf)
        return logits


def _apply_penalties(logits: Tensor, settings: dict[str, Any]) -> None:
    request = settings["__req__"]
    start = settings["prompt_length"]
    # A continued request's prompt includes the start of the response.
    prompt = request.origin_input_ids
    output = request.output_ids
    repetition, presence, frequency = (settings[f"{kind}_penalty"] for kind in ("repetition", "presence", "frequency"))
    if repetition != 1 or presence or frequency:
        tokens = torch.tensor([*prompt, *output], device=logits.device)
        seen = logits[tokens]
        response = tokens[start:]
        logits[tokens] = torch.where(seen > 0, seen / repetition, seen * repetition)
        counts = torch.zeros_like(logits).index_add_(0, response, logits.new_ones(len(response)))
        logits -= frequency * counts + presence * (counts > 0)
    if len(prompt) + len(output) - start < settings["min_new_tokens"]:
        logits[[token for token in settings["stop_tokens"] if token < len(logits)]] = -torch.inf


def _excluded(logits: Tensor, min_p: float, top_k: int | None, top_p: float) -> Tensor:
    """Return a mask of the tokens that min-p, top-k and top-p exclude."""
    cut = (logits - logits.amax(-1, keepdim=True)).exp() < min_p
    if top_k and top_k < logits.shape[1]:
        cut |= logits < logits.topk(top_k).values[:, -1:]
    if top_p < 1:
        probs, order = logits.masked_fill(cut, -torch.inf).softmax(-1).sort(descending=True)
        cut |= torch.empty_like(cut).scatter_(1, order, probs.cumsum(-1) - probs >= top_p)
    return cut

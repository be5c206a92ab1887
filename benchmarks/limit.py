"""The time that a job's products with the weights would take, at the best rate that this CPU shows."""

import timeit
from functools import cache, partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL, Conversation

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_tokenizer = cache(AutoTokenizer.from_pretrained)


@cache
def best_rate(precision: str) -> float:
    """FLOP/s of the fastest of two shapes and two kernels: torch's own, and oneDNN's on weights laid out for it."""
    rates = []
    for rows, inputs, outputs in [(2048, 2048, 2048), (1024, 576, 1536)]:
        left, weight = (torch.randn(count, inputs, dtype=DTYPES[precision]) for count in (rows, outputs))
        products = [partial(torch.mm, left, weight.T)]
        if precision == "fp32" or torch.ops.mkldnn._is_mkldnn_bf16_supported():
            blocked = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
            products.append(partial(torch.ops.mkldnn._linear_pointwise, left, blocked, None, "none", [], ""))
        rates += [2 * rows * inputs * outputs / min(timeit.repeat(each, number=1, repeat=20)) for each in products]
    return max(rates)


def faster_precision() -> str:
    return max(DTYPES, key=best_rate)


def least_seconds(prompt_tokens: float, response_tokens: float, passes: int, precision: str) -> float:
    """Each prompt goes through the layers once, and each response through the head too. Backward is two passes."""
    body, head = _weights()
    return 2 * passes * (body * (prompt_tokens + response_tokens) + head * response_tokens) / best_rate(precision)


def count_tokens(messages: Conversation) -> int:
    """With the opening of a reply, unless it ends in one."""
    opens = messages[-1]["role"] != "assistant"
    return len(_tokenizer(MODEL).apply_chat_template(messages, add_generation_prompt=opens)["input_ids"])


@cache
def _weights() -> tuple[int, int]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    return model.base_model.num_parameters(exclude_embeddings=True), model.get_output_embeddings().weight.numel()

"""Lets the official vLLM wheel, which has no CPU kernels, run on a CPU.

Only kernels are replaced. The scheduler, prefix cache, model code, weight loaders and sampler logic are vLLM's own.
"""

import torch
import torch.nn.functional as F
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe_method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """Naming this as `worker_cls` has vLLM import this module."""


def write_cache(key, value, key_cache, value_cache, slot_mapping, isa, **_):
    real = slot_mapping >= 0
    slots, block_size = slot_mapping[real], key_cache.shape[2]  # a cache is [blocks, heads, block, size]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[: len(real)][real]


def attend(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    alibi_slopes,
    sliding_window,
    block_table,
    softcap,
    s_aux=None,
    **_,
):
    assert causal and alibi_slopes is None and not softcap and s_aux is None
    for row, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[row : row + 2].tolist()
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        age = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (age >= 0) & (age < (sliding_window if sliding_window > 0 else length))
        queries = query[start:end].transpose(0, 1)
        output[start:end] = F.scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def experts(out, hidden, gate_up, down, gate_up_bias, down_bias, weights, chosen, skip_weighted, activation, isa):
    assert gate_up_bias is None and down_bias is None and not skip_weighted and activation == "silu"
    gate, up = torch.einsum("th,tkih->tki", hidden, gate_up[chosen.long()]).chunk(2, dim=-1)
    out.copy_(torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, down[chosen.long()], weights.to(hidden)))


def own_experts_only(self, *, topk_weights, topk_ids, expert_map, apply=CPUUnquantizedExperts.apply, **rest):
    """As a GPU's kernels do. The map has -1 for another rank's experts."""
    if expert_map is not None:
        local = expert_map[topk_ids.long()]
        topk_weights, topk_ids = topk_weights * (local >= 0), local.clamp(min=0)
    apply(self, topk_weights=topk_weights, topk_ids=topk_ids, expert_map=None, **rest)


def select_experts_kernel(moe_config, select=moe_method.select_unquantized_moe_backend):
    """With LoRA on any layer, vLLM would take Triton's kernel for the experts."""
    moe_config.is_lora_enabled = False
    return select(moe_config)


moe_method.select_unquantized_moe_backend = select_experts_kernel
CPUUnquantizedExperts.apply = own_experts_only
torch.ops._C.cpu_fused_moe = experts
torch.ops._C.prepack_moe_weight = lambda weight, out, isa: out.copy_(weight)
torch.ops._C.gelu_new = lambda out, x: out.copy_(F.gelu(x, approximate="tanh"))
torch.ops._C.init_cpu_memory_env = lambda nodes: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = attend
layer_utils.check_cpu_sgl_kernel = lambda *_: False
topk_topp_sampler.HAS_TRITON = False


# Triton's interpreter runs the kernels below too, but takes a second for each token.
def gumbel(argmax, *arguments, APPLY_TEMPERATURE, **_):
    cache, logits, bias, requests, seeds, positions, temperatures = (arguments[i] for i in (3, 10, 12, 14, 15, 16, 17))
    assert cache is None and bias is None
    for row, request in enumerate(requests.tolist()):
        scores, temperature = logits[row].float(), float(temperatures[request]) if request >= 0 else 0.0
        if temperature:
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[row]))) % 2**63)
            noise = torch.empty_like(scores).exponential_(generator=generator).log()
            scores = (scores / temperature if APPLY_TEMPERATURE else scores) - noise
        argmax[row] = scores.argmax()


def combine(argmax, _stride, _maxima, _maxima_stride, sampled, *_, **__):
    sampled.copy_(argmax[:, 0])


def apply_temperature(logits, _stride, requests, temperatures, *_, **__):
    chosen = temperatures[requests.long()]
    logits.div_(torch.where(chosen == 0, 1.0, chosen)[:, None])


def logprobs(out, logits, _stride, tokens, *_, **__):
    out.copy_(logits.float().log_softmax(-1).gather(1, tokens))


def ranks(out, logits, _stride, tokens, *_, **__):
    out.copy_((logits >= logits.gather(1, tokens.long().view(-1, 1))).sum(1))


KERNELS = {
    "gumbel._gumbel_sample_kernel": gumbel,
    "gumbel._gumbel_combine_kernel": combine,
    "gumbel._temperature_kernel": apply_temperature,
    "logprob._topk_log_softmax_kernel": logprobs,
    "logprob._ranks_kernel": ranks,
}
register_kernels({f"vllm.v1.worker.gpu.sample.{name}": kernel for name, kernel in KERNELS.items()})

"""Attention over vLLM's paged cache, with windows, soft caps, sinks and images, and latent attention's decoding step.

Chunked attention needs nothing here, because vLLM presents each chunk to the kernel as a sequence of its own.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import _cpu_ops
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backends.cpu_attn import (
    CPUAttentionBackend,
    CPUAttentionBackendImpl,
    CPUAttentionMetadataBuilder,
)
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend


class ImageSpans(NamedTuple):
    """The spans of tokens that all see each other, as an image's patches do in Gemma 3 and 4."""

    by_row: dict[int, list[tuple[int, int]]]  # the first and the last position of each
    within_window: bool  # whether a sliding window hides earlier tokens even of the same span


def install() -> None:
    """Put these kernels in place of vLLM's."""
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.mla_decode_kvcache_cpu = attend_to_latents
    for backend in (CPUAttentionBackend, MLACommonBackend, CPUMLABackend):
        backend.get_supported_head_sizes = staticmethod(list)  # to vLLM, an empty list means every size
    # vLLM's CPU backend drops the images' spans. These wrappers carry them to the kernel, as its GPU backends do.
    CPUAttentionMetadataBuilder.build = _keeping_image_spans(CPUAttentionMetadataBuilder.build)
    CPUAttentionBackendImpl.forward = _passing_image_spans(CPUAttentionBackendImpl.forward)


def _keeping_image_spans(build: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(build)
    def with_spans(builder: Any, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        metadata = build(builder, common_prefix_len, common_attn_metadata, fast_build)
        # Gemma 4 clears the attribute of this name for its layers of full attention.
        metadata.mm_prefix_range = common_attn_metadata.mm_req_doc_ranges
        return metadata

    return with_spans


def _passing_image_spans(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(forward)
    def with_spans(
        impl: Any, layer: Any, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, metadata: Any, **kwargs: Any
    ) -> Tensor:
        if metadata is not None:  # vLLM hands `scheduler_metadata` to the kernel without reading it
            spans = metadata.mm_prefix_range or {}
            metadata.scheduler_metadata = ImageSpans(spans, layer.mm_prefix_clamp_sliding_window)
        return forward(impl, layer, query, key, value, cache, metadata, **kwargs)

    return with_spans


def write_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, isa: str, **_: Any
) -> None:
    """Store the new tokens' keys and values in caches of shape [blocks, heads, block size, head size]."""
    is_real = slot_mapping >= 0  # padding has no slot
    slots = slot_mapping[is_real]
    block_size = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[: len(is_real)][is_real]


def attend(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window: int,
    block_table: Tensor,
    softcap: float,
    scheduler_metadata: ImageSpans,
    s_aux: Tensor | None = None,
    **_: Any,
) -> None:
    """Write the attention of each sequence's new tokens to `output`. `s_aux` has a sink's score for each head."""
    if not causal:
        raise NotImplementedError("the CPU kernels for vLLM compute only causal attention")
    heads_per_key = query.shape[1] // key_cache.shape[1]
    for row, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[row : row + 2].tolist()
        keys = _read_cache(key_cache, block_table[row], length).repeat_interleave(heads_per_key, dim=0)
        values = _read_cache(value_cache, block_table[row], length).repeat_interleave(heads_per_key, dim=0)
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        in_window = distance < (sliding_window if sliding_window > 0 else length)
        visible = (distance >= 0) & in_window
        for first, last in scheduler_metadata.by_row.get(row, ()):
            in_image = (torch.arange(length) >= first) & (torch.arange(length) <= last)
            visible |= in_image[length - (end - start) :, None] & in_image
        if scheduler_metadata.within_window:
            visible &= in_window
        # vLLM frees the blocks that have left a window, so they may hold anything, even NaN.
        is_read = visible.any(dim=0)
        keys, values = keys[:, is_read], values[:, is_read]
        distance, visible = distance[:, is_read], visible[:, is_read]

        scores = scale * torch.einsum("qhd,hkd->hqk", query[start:end].float(), keys)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[:, None, None] * distance
        scores = scores.masked_fill(~visible, -math.inf)
        log_total = scores.logsumexp(dim=-1, keepdim=True)
        if s_aux is not None:
            log_total = torch.logaddexp(log_total, s_aux.float()[:, None, None])
        output[start:end] = torch.einsum("hqk,hkd->qhd", (scores - log_total).exp(), values)


def attend_to_latents(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, seq_lens: Tensor
) -> None:
    """Write one decoding step of latent attention to `output`.

    The cache is [blocks, block size, latent size + RoPE size]. A whole entry is a key, and its latent part the value.
    """
    for row, length in enumerate(seq_lens.tolist()):
        keys = _read_cache(cache[:, None], block_table[row], length)[0]
        weights = (scale * query[row].float() @ keys.T).softmax(dim=-1)
        output[row] = weights @ keys[:, : output.shape[-1]]


def _read_cache(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """Return one sequence's entries in fp32, as [heads, length, head size]."""
    used = blocks[: math.ceil(length / cache.shape[2])].long()
    return cache[used].transpose(0, 1).flatten(1, 2)[:, :length].float()

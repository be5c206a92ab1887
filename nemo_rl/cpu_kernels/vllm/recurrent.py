"""Gated DeltaNet, Mamba 2 and the decoding step of a short convolution, on vLLM's cache of states.

They go one token at a time and share no code with the trainer's scans, so that each is a check of the other.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops import ssd_combined
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.worker import mamba_utils


def install() -> None:
    """Put these kernels in place of vLLM's."""
    vars(torch.ops._C).update(causal_conv1d_update_cpu_vec=convolution_step, selective_state_update_cpu=mamba_step)
    ssd_combined._mamba_chunk_scan_combined_fwd = mamba_scan
    gdn_attention.cpu_gdn_attention_core = gated_delta_net
    del _cpu_ops.causal_conv1d_weight_pack  # without it, vLLM leaves a convolution's weights as they are
    # Triton's interpreter runs the kernels that copy states. It would run a copy's 16 tiles one after another.
    mamba_utils._TEMPORAL_TILES = 1


def convolution_step(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    query_start_loc: Tensor | None,
    pad_slot: int,
) -> Tensor:
    """Convolve one new token of each sequence, and move it into `states`, which is [slots, channels, width - 1]."""
    return causal_conv1d.causal_conv1d_fn_cpu(
        x.T,
        weight,
        bias,
        states,
        query_start_loc=torch.arange(len(x) + 1),
        cache_indices=slots,
        has_initial_state=torch.ones(len(x), dtype=torch.bool),
        activation=activation,
        pad_slot_id=pad_slot,
    ).T


def mamba_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    chunk_size: int,
    out: Tensor,
    *,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    initial_states: Tensor | None,
    return_intermediate_states: bool,
    seq_idx: Tensor,
    cu_chunk_seqlens: Tensor,
    last_chunk_indices: Tensor,
    state_dtype: torch.dtype,
    **_: Any,
) -> Tensor:
    """Run Mamba 2 over prompts, and return the last state of each, or for the prefix cache that of each chunk.

    `x` is [tokens, heads, head size]. `dt`, `a` and `D` have one number for each head, and `seq_idx` has each chunk's
    sequence.
    """
    dt = _step_sizes(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    states = torch.zeros(len(last_chunk_indices), *x.shape[1:], b.shape[-1], dtype=torch.float32)
    if initial_states is not None:
        states.copy_(initial_states)
    after_chunks = []
    for row, (start, end) in zip(seq_idx.tolist(), pairwise(cu_chunk_seqlens.tolist()), strict=True):
        for t in range(start, end):
            out[t] = _advance_mamba(states[row], x[t], dt[t, :, None], a[:, None, None], b[t], c[t])
        if return_intermediate_states:
            after_chunks.append(states[row].clone())
    _add_skip_and_gate(out, x, None if D is None else D.view(x.shape[1], -1), z)
    if return_intermediate_states:
        return torch.stack(after_chunks).to(state_dtype)
    return states.to(state_dtype)


def mamba_step(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    read_slots: Tensor,
    write_slots: Tensor | None,
    pad_slot: int,
    out: Tensor,
    *_: Any,
) -> None:
    """Run Mamba 2 on one new token of each sequence. Here `dt`, `a` and `d` come expanded over a head's channels."""
    dt = _step_sizes(dt, dt_bias, dt_softplus)
    if write_slots is None:
        write_slots = read_slots
    for row, (read, write) in enumerate(
        zip(read_slots.flatten().tolist(), write_slots.flatten().tolist(), strict=True)
    ):
        if read != pad_slot:
            state = states[read].to(torch.float32, copy=True)
            out[row] = _advance_mamba(state, x[row], dt[row], a, b[row], c[row])
            states[write] = state
    _add_skip_and_gate(out, x, d, z)


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float()
    if bias is not None:
        dt = dt + bias
    return F.softplus(dt) if softplus else dt


def _advance_mamba(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Update a state of shape [heads, head size, state size] with one token, and return that token's output."""
    heads_per_group = len(x) // len(b)
    b = b.float().repeat_interleave(heads_per_group, dim=0)
    c = c.float().repeat_interleave(heads_per_group, dim=0)
    state *= torch.exp(dt[..., None] * a)
    state += (dt * x)[..., None] * b[:, None]
    return torch.einsum("hdn,hn->hd", state, c)


def _add_skip_and_gate(out: Tensor, x: Tensor, d: Tensor | None, z: Tensor | None) -> None:
    if d is not None:
        out += d * x
    if z is not None:
        out *= F.silu(z)


def gated_delta_net(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """Run a Gated DeltaNet's convolution and delta rule. vLLM's operator of this signature takes only 16 bits."""
    context = get_forward_context()
    if context.attn_metadata is None:  # vLLM is only measuring memory
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    boundaries = batch.non_spec_query_start_loc
    slots = batch.non_spec_state_indices_tensor
    continues = batch.has_initial_state
    if continues is None:  # every sequence is decoding
        continues = torch.ones(len(slots), dtype=torch.bool)
    convolution_states, states = layer.kv_cache[:2]
    if not is_conv_state_dim_first():
        convolution_states = convolution_states.transpose(1, 2)

    convolved = causal_conv1d.causal_conv1d_fn_cpu(
        mixed_qkv.T,
        layer.conv1d.weight.flatten(1),
        layer.conv1d.bias,
        convolution_states,
        query_start_loc=boundaries,
        cache_indices=slots,
        has_initial_state=continues,
        activation=layer.activation,
    ).T
    query, key, value = (part[0].float() for part in layer.rearrange_mixed_qkv(convolved))
    heads_per_key = value.shape[1] // key.shape[1]
    query = _unit_length(query).repeat_interleave(heads_per_key, dim=1) * key.shape[-1] ** -0.5
    key = _unit_length(key).repeat_interleave(heads_per_key, dim=1)
    decay = torch.exp(-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias))
    strength = b.float().sigmoid()

    for row, (start, end) in enumerate(pairwise(boundaries.tolist())):
        state = torch.zeros(states.shape[1:], dtype=torch.float32)  # [heads, value size, key size]
        if continues[row]:
            state.copy_(states[slots[row]])
        for t in range(start, end):
            state *= decay[t, :, None, None]
            error = value[t] - torch.einsum("hvk,hk->hv", state, key[t])
            state += (strength[t, :, None] * error)[..., None] * key[t, :, None]
            core_attn_out[t] = torch.einsum("hvk,hk->hv", state, query[t])
        states[slots[row]] = state


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(dim=-1, keepdim=True) + 1e-6)

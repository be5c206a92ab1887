"""The forward passes of recurrent and convolutional layers, written on a `TokenMixer`.

Each uses the weights and submodules of transformers' own layer, and maps hidden states of [tokens, width] to the same
shape. Sizes are read from the weights, of which a tensor-parallel rank holds only its own heads.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from nemo_rl.models.families.family import RecurrentKind
from nemo_rl.models.mixing.interface import Recurrence, TokenMixer


def gated_delta_net(layer: Any, mixer: TokenMixer, hidden: Tensor) -> Tensor:
    """Gated DeltaNet as in Qwen3.5, which has a projection for each of its inputs."""
    gate = layer.in_proj_z(hidden)
    joined = layer.in_proj_qkv(hidden)
    outputs = gated_delta_rule(layer, mixer, joined, gate, layer.in_proj_b(hidden), layer.in_proj_a(hidden))
    return layer.out_proj(outputs)


def interleaved_gated_delta_net(layer: Any, mixer: TokenMixer, hidden: Tensor) -> Tensor:
    """Gated DeltaNet as in Qwen3-Next, whose two projections give their outputs one key head at a time."""
    heads_per_key = layer.num_v_heads // layer.num_k_heads
    sizes = [layer.head_k_dim, layer.head_k_dim, heads_per_key * layer.head_v_dim, heads_per_key * layer.head_v_dim]
    by_key_head = layer.in_proj_qkvz(hidden).unflatten(1, (-1, sum(sizes)))
    query, key, value, gate = (part.flatten(1) for part in by_key_head.split(sizes, dim=2))
    strength, time_step = layer.in_proj_ba(hidden).unflatten(1, (-1, 2, heads_per_key)).unbind(2)
    joined = torch.cat([query, key, value], dim=1)
    return layer.out_proj(gated_delta_rule(layer, mixer, joined, gate, strength.flatten(1), time_step.flatten(1)))


def gated_delta_rule(
    layer: Any, mixer: TokenMixer, joined: Tensor, gate: Tensor, strength: Tensor, time_step: Tensor
) -> Tensor:
    """Compute Gated DeltaNet between its input and output projections. `joined` has the queries, keys and values."""
    joined = ACT2FN[layer.activation](_convolve(layer.conv1d, mixer, layer.layer_idx, joined))
    value_width = gate.shape[1]
    key_width = (joined.shape[1] - value_width) // 2
    query, key, value = joined.split([key_width, key_width, value_width], dim=1)
    recurrence = Recurrence(
        query=_with_norm(query.unflatten(1, (-1, layer.head_k_dim)), layer.head_k_dim**-0.5),
        key=_with_norm(key.unflatten(1, (-1, layer.head_k_dim)), 1.0),
        value=value.unflatten(1, (-1, layer.head_v_dim)),
        log_decay=-layer.A_log.float().exp() * F.softplus(time_step.float() + layer.dt_bias),
        strength=strength.sigmoid(),
        delta_rule=True,
    )
    outputs = mixer.scan(layer.layer_idx, recurrence)
    return layer.norm(outputs, gate.view_as(outputs)).flatten(1)


def mamba2(layer: Any, mixer: TokenMixer, hidden: Tensor) -> Tensor:
    """Mamba 2 as in Nemotron-H. In the paper's names, the query is C, the key is B and the value is x."""
    heads = len(layer.A_log)
    value_width = heads * layer.head_dim
    channels = len(layer.conv1d.weight)
    key_width = (channels - value_width) // 2
    gate, joined, time_step = layer.in_proj(hidden).split([value_width, channels, heads], dim=1)
    joined = ACT2FN[layer.activation](_convolve(layer.conv1d, mixer, layer.layer_idx, joined))
    value, key, query = joined.split([value_width, key_width, key_width], dim=1)
    value = value.unflatten(1, (heads, -1))
    time_step = F.softplus(time_step.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    recurrence = Recurrence(
        query=query.unflatten(1, (-1, layer.ssm_state_size)),
        key=key.unflatten(1, (-1, layer.ssm_state_size)),
        value=value,
        log_decay=-layer.A_log.float().exp() * time_step,
        strength=time_step,
        delta_rule=False,
    )
    outputs = torch.addcmul(mixer.scan(layer.layer_idx, recurrence), value, layer.D[:, None])
    return layer.out_proj(layer.norm(outputs.flatten(1), gate))


def short_convolution(layer: Any, mixer: TokenMixer, hidden: Tensor) -> Tensor:
    """The doubly gated short convolution of LFM2."""
    input_gate, output_gate, inputs = layer.in_proj(hidden).chunk(3, dim=1)
    return layer.out_proj(output_gate * _convolve(layer.conv, mixer, layer.layer_idx, input_gate * inputs))


FORWARD_PASSES: dict[RecurrentKind, Callable[[Any, TokenMixer, Tensor], Tensor]] = {
    "gated_delta_net": gated_delta_net,
    "interleaved_gated_delta_net": interleaved_gated_delta_net,
    "mamba2": mamba2,
    "short_convolution": short_convolution,
}


def _convolve(convolution: Any, mixer: TokenMixer, layer: int, inputs: Tensor) -> Tensor:
    return mixer.convolve(layer, inputs, convolution.weight.squeeze(1), convolution.bias)


def _with_norm(heads: Tensor, norm: float) -> Tensor:
    """Scale each head's vector to this L2 norm, in fp32."""
    heads = heads.float()
    squares = torch.linalg.vector_norm(heads, dim=-1, keepdim=True).square()
    return heads * (norm * torch.rsqrt(squares + 1e-6))

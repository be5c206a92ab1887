"""The layers that mix tokens, on the row's `TokenMixer`. Megatron's own cannot share a prompt's tokens.

Each is built from `original`, the same module of the transformers model, which has its sizes but no weights.
"""

import copy
import inspect
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_rl.models.mixing.hook import attend_by_head, visibility_of
from nemo_rl.models.mixing.interface import AttentionRule
from nemo_rl.models.mixing.recurrent_layers import gated_delta_rule
from nemo_rl.models.policy.megatron.architecture import mapping_of
from nemo_rl.models.policy.megatron.layers import LayerKit, ReplicatedLinear, RowParams, placement


class Attention(nn.Module):
    """Megatron's `core_attention`, replaced with transformers' RoPE and the row's own attention function."""

    def __init__(self, original: Any, *, config: Any, **unused: Any) -> None:
        super().__init__()
        self._layer = original.layer_idx
        self._model_config = original.config
        self._scale = original.scaling
        self._visibility = visibility_of(original.config, self._layer)
        self._rotate = _modeling_file(original).apply_rotary_pos_emb
        self.sinks = None
        if hasattr(original, "sinks"):
            heads = len(original.sinks) // config.tensor_model_parallel_size
            self.sinks = nn.Parameter(torch.empty(heads, **placement(config)))

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: RowParams, **unused: Any
    ) -> Tensor:
        """Map states of shape [tokens, 1, heads, size] to an output of shape [tokens, 1, heads x size]."""
        mixer = packed_seq_params.mixer
        assert mixer
        query, key, value = (states.permute(1, 2, 0, 3) for states in (query, key, value))
        query, key = self._rotate(query, key, *packed_seq_params.rotation)
        if query_scale := mapping_of(self._model_config).query_scale:
            query = query * query_scale(self._model_config, mixer.positions)[:, None].to(query.dtype)
        rule = AttentionRule(self._scale, self._visibility, sinks=self.sinks)
        return attend_by_head(mixer, self._layer, query, key, value, rule).flatten(1)[:, None]


class LatentAttention(nn.Module):
    """DeepSeek's multi-head latent attention, on Megatron's parallel linear layers.

    Megatron's `MLASelfAttention` applies its own RoPE by a token's place in the row, which need not be its position.
    """

    def __init__(self, original: Any, kit: LayerKit, *, config: Any, pg_collection: Any, **unused: Any) -> None:
        super().__init__()
        self._layer = original.layer_idx
        self._rule = AttentionRule(original.scaling)
        self._group = pg_collection.tp
        self._sequence_parallel = config.sequence_parallel
        self._latent_size = original.kv_lora_rank
        self._plain_size = original.qk_nope_head_dim
        self._rotated_size = original.qk_rope_head_dim
        self._value_size = original.v_head_dim
        self._has_latent_query = original.q_lora_rank is not None
        functions = _modeling_file(original)
        is_interleaved = original.config.rope_interleave
        self._rotate = functions.apply_rotary_pos_emb_interleave if is_interleaved else functions.apply_rotary_pos_emb

        def split_outputs(layer: nn.Linear) -> nn.Module:
            return kit.split_outputs(config, layer.in_features, layer.out_features)

        def norm(layer: Any) -> nn.Module:
            return kit.norm(config=config, hidden_size=len(layer.weight), eps=layer.variance_epsilon)

        if self._has_latent_query:
            self.linear_q_down_proj = ReplicatedLinear(config, original.q_a_proj)
            self.q_layernorm = norm(original.q_a_layernorm)
            self.linear_q_up_proj = split_outputs(original.q_b_proj)
        else:
            self.linear_q_proj = split_outputs(original.q_proj)
        self.linear_kv_down_proj = ReplicatedLinear(config, original.kv_a_proj_with_mqa)
        self.kv_layernorm = norm(original.kv_a_layernorm)
        self.linear_kv_up_proj = split_outputs(original.kv_b_proj)
        self.linear_proj = kit.split_inputs(config, original.o_proj)

    def forward(self, hidden: Tensor, *, packed_seq_params: RowParams, **unused: Any) -> tuple[Tensor, Tensor | None]:
        """Map states of shape [tokens, 1, width] to an output of that shape, and the bias that is left to add."""
        plain_query, rotated_query = _by_head(self._queries(hidden), self._plain_size, self._rotated_size)
        compressed, _ = self.linear_kv_down_proj(hidden)
        latent, shared_key = compressed.split([self._latent_size, self._rotated_size], dim=-1)
        expanded, _ = self.linear_kv_up_proj(self.kv_layernorm(latent.contiguous()))
        plain_key, value = _by_head(expanded, self._plain_size, self._value_size)
        (shared_key,) = _by_head(self._for_all_heads(shared_key.contiguous()), self._rotated_size)

        rotated_query, shared_key = self._rotate(rotated_query, shared_key, *packed_seq_params.rotation)
        query = torch.cat([plain_query, rotated_query], dim=-1)
        key = torch.cat([plain_key, shared_key.expand_as(rotated_query)], dim=-1)
        assert packed_seq_params.mixer
        output = attend_by_head(packed_seq_params.mixer, self._layer, query, key, value, self._rule)
        return self.linear_proj(output.flatten(1)[:, None])

    def _queries(self, hidden: Tensor) -> Tensor:
        if not self._has_latent_query:
            return self.linear_q_proj(hidden)[0]
        latent, _ = self.linear_q_down_proj(hidden)
        return self.linear_q_up_proj(self.q_layernorm(latent))[0]

    def _for_all_heads(self, states: Tensor) -> Tensor:
        """Return all tokens' states. The backward pass sums the gradients from every rank's heads."""
        if self._sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(states, group=self._group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(states, group=self._group)


class GatedDeltaNet(nn.Module):
    """Gated DeltaNet on Megatron's parallel linear layers. Its attributes are those that `gated_delta_rule` reads.

    Megatron's own needs fla's GPU kernels, and cannot continue several responses from the state after one prompt.
    """

    def __init__(self, original: Any, kit: LayerKit, *, config: Any, **unused: Any) -> None:
        super().__init__()
        self.layer_idx = original.layer_idx
        self.activation = original.activation
        self.head_k_dim = original.head_k_dim
        self.head_v_dim = original.head_v_dim
        widths = [original.conv_dim, original.value_dim, original.num_v_heads, original.num_v_heads]
        self._own_widths = [width // config.tensor_model_parallel_size for width in widths]
        channels, _, heads, _ = self._own_widths
        where = placement(config)

        self.in_proj = kit.split_outputs(config, config.hidden_size, sum(widths))
        self.conv1d = nn.Conv1d(channels, channels, original.conv_kernel_size, groups=channels, bias=False, **where)
        self.dt_bias = nn.Parameter(torch.empty(heads, **where))
        self.A_log = nn.Parameter(torch.empty(heads, **where))
        self.norm = copy.deepcopy(original.norm)
        self.norm.weight = nn.Parameter(torch.empty(self.head_v_dim, **where))
        vars(self.norm.weight)["sum_gradients_across_tp_domain"] = True  # all heads share it
        self.out_proj = kit.split_inputs(config, original.out_proj)

    def forward(self, hidden: Tensor, *, packed_seq_params: RowParams, **unused: Any) -> tuple[Tensor, Tensor | None]:
        """Map states of shape [tokens, 1, width] to an output of that shape, and the bias that is left to add."""
        projected, _ = self.in_proj(hidden)
        assert packed_seq_params.mixer
        output = gated_delta_rule(self, packed_seq_params.mixer, *projected.squeeze(1).split(self._own_widths, dim=1))
        return self.out_proj(output[:, None])


def _by_head(states: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    """Split [tokens, 1, heads x sum(sizes)] into one tensor of [1, heads, tokens, size] for each size."""
    return states.unflatten(2, (-1, sum(sizes))).permute(1, 2, 0, 3).split(list(sizes), dim=3)


def _modeling_file(original: nn.Module) -> Any:
    """Return the Python module that defines a transformers layer. It has that family's way of applying RoPE."""
    return inspect.getmodule(type(original))

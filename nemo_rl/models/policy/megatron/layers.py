"""The attention and norm that we plug into Megatron's layers. Its own attention cannot share a prompt's tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from nemo_rl.models.mixing.hook import visibility_of
from nemo_rl.models.mixing.interface import AttentionRule, TokenMixer
from nemo_rl.models.policy.megatron.architecture import mapping_of


@dataclass
class RowParams(PackedSeqParams):
    """Carries our inputs in the one argument that Megatron passes down to attention, also when it recomputes."""

    mixer: TokenMixer | None = None
    rotation: tuple[Tensor, ...] = ()  # cosines and sines


class Attention(nn.Module):
    """Megatron's `core_attention`, replaced with transformers' RoPE and the row's own attention function."""

    def __init__(self, model_config: Any, *, layer_number: int, **unused: Any) -> None:
        super().__init__()
        self._layer = layer_number - 1
        self._visibility = visibility_of(model_config, self._layer)
        self._model_config = model_config

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: RowParams, **unused: Any
    ) -> Tensor:
        """Map states of shape [tokens, 1, heads, size] to an output of shape [tokens, 1, heads x size]."""
        query, key, value = (states.permute(1, 2, 0, 3) for states in (query, key, value))
        query, key = apply_rotary_pos_emb(query, key, *packed_seq_params.rotation)
        assert packed_seq_params.mixer
        if query_scale := mapping_of(self._model_config).query_scale:
            query = query * query_scale(self._model_config, packed_seq_params.mixer.positions)[:, None].to(query.dtype)
        rule = AttentionRule(key.shape[-1] ** -0.5, self._visibility)
        output = packed_seq_params.mixer.attend(self._layer, query, key, value, rule)
        return output[0].flatten(1)[:, None]


class Norm(LlamaRMSNorm):
    """RMSNorm for runs without Transformer Engine, where Megatron's own norm refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        self.to("cpu" if config.use_cpu_initialization else torch.cuda.current_device(), config.params_dtype)
        self.weight.__dict__["sequence_parallel"] = config.sequence_parallel

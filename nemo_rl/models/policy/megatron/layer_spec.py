"""Choosing the parts of a Megatron decoder layer that computes what a transformers layer does."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, SequentialMLP, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import nn

from nemo_rl.models.families import family_of
from nemo_rl.models.policy.megatron.architecture import mapping_of, needs_stacked_experts
from nemo_rl.models.policy.megatron.experts import SharedExperts, StackedExperts
from nemo_rl.models.policy.megatron.layers import LayerKit, Norm, has_bias
from nemo_rl.models.policy.megatron.mixing import Attention, GatedDeltaNet, LatentAttention
from nemo_rl.models.policy.megatron.router import Router

_RECURRENT_LAYERS = {"gated_delta_net": GatedDeltaNet}


def layer_kit(settings: TransformerConfig) -> LayerKit:
    if settings.transformer_impl == "transformer_engine":
        return LayerKit(te.TENorm, te.TEColumnParallelLinear, te.TERowParallelLinear)
    return LayerKit(Norm, tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear)


def layer_spec(config: Any, settings: TransformerConfig, original: Any, index: int) -> ModuleSpec:
    """Return the spec of decoder layer number `index`, which in transformers is `original`.

    Norms are not fused into the linear layers, because LoRA needs their output.
    """
    kit = layer_kit(settings)
    parts = TransformerLayerSubmodules(
        input_layernorm=kit.norm,
        self_attention=_token_mixing(config, settings, kit, original),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=kit.norm,
        mlp=_feed_forward(config, settings, kit, original, index),
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(TransformerLayer, submodules=parts)


def _token_mixing(config: Any, settings: TransformerConfig, kit: LayerKit, layer: Any) -> ModuleSpec:
    recurrent = family_of(config).recurrent_layer
    for module in layer.children():
        if recurrent and type(module).__name__ == recurrent.class_name:
            return ModuleSpec(_RECURRENT_LAYERS[recurrent.kind], {"original": module, "kit": kit})
    original = layer.self_attn
    if mapping_of(config).has_latent_attention:
        return ModuleSpec(LatentAttention, {"original": original, "kit": kit})
    head_norm = kit.norm if settings.qk_layernorm else None
    parts = SelfAttentionSubmodules(
        linear_qkv=partial(_with_bias_of, original.q_proj, kit.column),
        core_attention=partial(Attention, original),
        linear_proj=partial(_with_bias_of, original.o_proj, kit.row),
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    return ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, parts)


def _with_bias_of(original: nn.Linear, build: Callable[..., nn.Module], *sizes: int, **options: Any) -> nn.Module:
    """Build a linear layer that has a bias if `original` has. Megatron has one switch for attention and the MLP."""
    return build(*sizes, **options | {"bias": has_bias(original)})


def _feed_forward(
    config: Any, settings: TransformerConfig, kit: LayerKit, layer: Any, index: int
) -> Callable[..., nn.Module]:
    linear = MLPSubmodules(linear_fc1=kit.column, linear_fc2=kit.row)
    if not (settings.num_moe_experts and settings.moe_layer_freq[index]):
        return partial(MLP.as_mlp_submodule, submodules=linear)

    def original_of(part: str) -> Any:
        source = mapping_of(config).layer.get(part)
        return layer.get_submodule(source.modules[0]) if source else None

    if needs_stacked_experts(layer.mlp.experts):
        experts = partial(StackedExperts, layer.mlp.experts)
    elif settings.transformer_impl == "transformer_engine" and settings.moe_grouped_gemm:
        grouped = GroupedMLPSubmodules(te.TEColumnParallelGroupedLinear, te.TERowParallelGroupedLinear)
        experts = partial(TEGroupedMLP, submodules=grouped)
    else:
        experts = partial(SequentialMLP, submodules=linear)
    parts = MoESubmodules(
        experts=experts,
        shared_experts=partial(SharedExperts, original_of("mlp.shared_experts.gate"), submodules=linear),
        router=partial(Router, original_of("mlp.router"), sum(settings.moe_layer_freq[:index])),
    )
    return partial(MoELayer, submodules=parts)

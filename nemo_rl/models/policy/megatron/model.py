"""Building this rank's process groups, config and model for Megatron."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.extensions import transformer_engine as te
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import nn

from nemo_rl.config.parallel import MegatronConfig, Sizes
from nemo_rl.distributed.slot import subgroup_backend
from nemo_rl.models.huggingface import decoder_layers, is_classifier
from nemo_rl.models.policy.megatron.architecture import architecture
from nemo_rl.models.policy.megatron.layer_spec import layer_kit, layer_spec

_current_groups: dict[Sizes, ProcessGroupCollection] = {}


def form_groups(sizes: Sizes, seed: int) -> ProcessGroupCollection:
    """Create Megatron's process groups, or reuse them.

    It keeps them in globals, so a process has one layout at a time.
    """
    if sizes not in _current_groups:
        logging.getLogger("megatron").setLevel(logging.ERROR)  # it warns about settings that users cannot change
        _current_groups.clear()
        parallel_state.destroy_model_parallel()
        with patch.object(parallel_state, "create_group", partial(_create_group, parallel_state.create_group)):
            parallel_state.initialize_model_parallel(
                tensor_model_parallel_size=sizes.tensor,
                pipeline_model_parallel_size=sizes.pipeline,
                context_parallel_size=sizes.context,
                expert_model_parallel_size=sizes.expert,
                create_gloo_process_groups=False,
            )
        _current_groups[sizes] = ProcessGroupCollection.use_mpu_process_groups()
    tensor_parallel.model_parallel_cuda_manual_seed(seed % 2**31)
    return _current_groups[sizes]


def _create_group(create: Callable[..., Any], *args: Any, backend: str | None = None, **options: Any) -> Any:
    """Create a group with our backend. Megatron has no option for that, and expects a default group with NCCL alone."""
    return create(*args, backend=backend or subgroup_backend(), **options)


def transformer_config(
    config: Any, layout: MegatronConfig, dtype: torch.dtype, device: torch.device, *, recompute: bool
) -> TransformerConfig:
    """Build Megatron's config from the model's config, the layout and the user's `transformer_config_kwargs`."""
    sizes = layout.sizes
    user_settings = layout.transformer_config_kwargs
    use_te = uses_transformer_engine(device, dtype)
    stages = [["decoder"] * len(stage) for stage in layout.stages(config.num_hidden_layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    settings = {
        "activation_func": F.silu,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "moe_router_load_balancing_type": "aux_loss" if user_settings.get("moe_aux_loss_coeff") else "none",
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": use_te,
        "moe_permute_fusion": use_te,
        "bias_activation_fusion": use_te,
        "transformer_impl": "transformer_engine" if use_te else "local",
        "tensor_model_parallel_size": sizes.tensor,
        "context_parallel_size": sizes.context,
        "pipeline_model_parallel_size": sizes.pipeline,
        "expert_model_parallel_size": sizes.expert,
        "pipeline_model_parallel_layout": stages if sizes.pipeline > 1 else None,
        "sequence_parallel": sizes.tensor > 1 and layout.sequence_parallel is not False,
        "variable_seq_lengths": sizes.pipeline > 1,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "use_cpu_initialization": device.type == "cpu",
        "perform_initialization": False,
        "finalize_model_grads_func": finalize_model_grads,
    }
    if user_settings.get("recompute_granularity", "full" if recompute else None) == "full":
        settings |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(**architecture(config) | settings | user_settings)


def build_model(original: Any, settings: TransformerConfig, layers: range, groups: ProcessGroupCollection) -> GPTModel:
    """Build this rank's layers of the transformers model `original`, with their weights unset."""
    config = original.config
    is_scalar = is_classifier(config)
    original_layers = decoder_layers(original)
    specs = [layer_spec(config, settings, original_layers[index], index) for index in layers]
    model = GPTModel(
        settings,
        TransformerBlockSubmodules(specs, layer_norm=layer_kit(settings).norm),
        vocab_size=math.ceil(config.vocab_size / groups.tp.size()) * groups.tp.size(),
        max_sequence_length=config.max_position_embeddings,
        pre_process=layers.start == 0,
        post_process=layers.stop == settings.num_layers,
        share_embeddings_and_output_weights=config.tie_word_embeddings and not is_scalar,
        position_embedding_type="none",
        pg_collection=groups,
    )
    if is_scalar and model.post_process:
        model.output_layer = nn.Linear(config.hidden_size, 1, bias=False, dtype=settings.params_dtype)
        vars(model.output_layer.weight)["sum_gradients_across_tp_domain"] = True
    return model


def uses_transformer_engine(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether to use Transformer Engine. It is not used in fp32, because it would multiply in TF32."""
    return te.HAVE_TE and device.type == "cuda" and dtype != torch.float32

"""What the library needs to know of a family of models, beyond what transformers says of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

RecurrentKind = Literal["gated_delta_net", "interleaved_gated_delta_net", "mamba2", "short_convolution"]


class RecurrentLayer(NamedTuple):
    """A module that mixes tokens without attention. `mixing/recurrent_layers.py` has a forward pass for each kind."""

    class_name: str
    kind: RecurrentKind
    heads: str | None = None  # the setting in the model's config that counts its heads
    key_heads: str | None = None  # and the one that counts its key heads


class PlainAttention(NamedTuple):
    """An attention module that `fused/layers.py` can compute: `q_proj`, `k_proj`, `v_proj`, RoPE and a projection.

    The strings are names of its attributes.
    """

    output: str = "o_proj"
    query_norm: str = "q_norm"  # if it has one, and then it has `key_norm` too
    key_norm: str = "k_norm"
    cap: str | None = None
    sinks: str | None = None
    has_output_gate: bool = False
    repeats_angles: bool = True  # whether its cosines and sines are given for both channels of each pair


PLAIN_ATTENTION = PlainAttention()


class Split(NamedTuple):
    """How tensor parallelism splits a tensor. A layer's bias is split with its outputs."""

    dim: int
    # If the dimension joins several projections: their sizes, given the block. Each is split by itself.
    parts: Callable[[Any], Sequence[int]] | None = None
    unit: int = 1  # so many neighbours stay together


OUTPUTS = Split(0)
INPUTS = Split(1)

# A module whose output is a sum over the ranks, given as the splits of its layers and parameters by their names in it.
# What is not named is computed by every rank.
Block = Mapping[str, Split]


class ModuleSource(NamedTuple):
    """The transformers modules that one Megatron module is made of, or the tensor that one of its tensors is."""

    modules: tuple[str, ...]
    dim: int | None = None  # the dimension that tensor parallelism splits
    by_key_head: bool = False  # whether the modules' rows are interleaved, one key head with its queries at a time
    has_gates: bool = False  # whether each head's queries in the first module are followed by the gates of its output
    # If the first module joins several projections: their sizes, given the config. Each is split by itself.
    parts: Callable[[Any], Sequence[int]] | None = None


class MegatronMapping(NamedTuple):
    """How a family's config and weights map to Megatron's."""

    layer: dict[str, ModuleSource]  # by the module's name within a Megatron layer
    settings: Callable[[Any], dict[str, Any]]  # the Megatron settings that are particular to this family
    query_scale: Callable[[Any, Any], Any] | None = None  # given the config and the positions, each query's factor
    has_latent_attention: bool = False


class LanguageModel(NamedTuple):
    """The causal language model that computes the same on text as a multimodal model does."""

    model_type: str
    settings: Mapping[str, Any] = {}  # what its config must say, and the multimodal model's takes for granted


@dataclass(frozen=True)
class Family:
    """A family of models. Every field but the first two has the value of a plain transformer as its default.

    Attributes:
        name: The name in messages and in the docs.
        model_types: The `model_type` of its checkpoints, and then those of any language models inside them.
        recurrent_layer: The module that some of its layers have in place of attention.
        attention: What its attention module consists of, or None if only transformers' code can compute it.
        feed_forward: The gate, up and down projections of its feed-forward blocks.
        norm_offset: What its RMS norms add to their weights.
        blocks: How tensor parallelism splits its modules, by class name, where transformers' own plan does not say.
        experts_per_token: The setting in its config that counts the experts that a token passes through.
        router_bias: The names that a bias for its routers' choice of experts may have, if it has one.
        megatron: Its mapping to Megatron, if that backend can train it.
        fused_lora: The layers to which vLLM and SGLang can apply an adapter themselves, by the engines' names, each
            with the layers of transformers that it is made of. Both pass over the factors of any layer that they do
            not expect, so only tested layers are listed.
        engine_settings: Given its language model's config, the settings that vLLM and SGLang read although
            transformers does not, with the values that describe what transformers computes.
        sglang_needs_whole_model: Whether SGLang can load its language model only as part of the multimodal one.
        vllm_generation_settings: The settings of its config that vLLM reads from the generation config instead.
        liger: Whether Liger's kernels compute its norms and feed-forward blocks.
        image_encoder: The path of its image encoder, if it can train on images.
        whole_images: Given its language model's config, the kinds of layer in which a patch sees all of its image.
        images_by_default: Whether it is held whole even if no row has an image.
        audio_modules: The paths of the modules that only sound reaches, if its config has an `audio_config`.
        language_model: What it is on text, if transformers has no causal class for its own language model.
        stores_experts_transposed: Whether its files have its stacked experts as [experts, inputs, outputs].
        refused_by_peft: The linear layers on which peft refuses LoRA, so that an exported adapter holds them whole.
        published_prefixes: The beginnings of names that transformers writes, each with what its published files have.
        file_conversions: Rules for reading the published files that transformers' own rules do not cover.
    """

    name: str
    model_types: tuple[str, ...]
    recurrent_layer: RecurrentLayer | None = None
    attention: PlainAttention | None = PLAIN_ATTENTION
    feed_forward: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    norm_offset: float = 0.0
    blocks: Mapping[str, Block] = field(default_factory=dict)
    experts_per_token: str = "num_experts_per_tok"
    router_bias: tuple[str, ...] = ("e_score_correction_bias", "expert_bias")
    megatron: MegatronMapping | None = None
    fused_lora: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    engine_settings: Callable[[Any], dict[str, Any]] = lambda config: {}
    sglang_needs_whole_model: bool = False
    vllm_generation_settings: tuple[str, ...] = ()
    liger: bool = False
    image_encoder: str | None = None
    whole_images: Callable[[Any], Collection[str]] = lambda config: ()
    images_by_default: bool = False
    audio_modules: tuple[str, ...] = ()
    language_model: LanguageModel | None = None
    stores_experts_transposed: bool = False
    refused_by_peft: tuple[str, ...] = ()
    published_prefixes: Mapping[str, str] = field(default_factory=dict)
    file_conversions: Callable[[], list[Any]] = list

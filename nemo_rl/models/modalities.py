"""What a run's options mean for a model that sees, or for one that does not."""

from typing import Any

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.policy import ModelConfig, PolicyConfig
from nemo_rl.data.processing import Processor
from nemo_rl.errors import UserError
from nemo_rl.models.families import families_with, family_of
from nemo_rl.models.forms import is_multimodal, is_vision_model, takes_images
from nemo_rl.models.huggingface import can_pack


def frozen_encoders(options: ModelConfig, model: Any) -> list[str]:
    """Patterns for their weights and layers. `model` is transformers' config."""
    is_frozen = isinstance(options, PolicyConfig) and options.freeze_vision_tower and is_vision_model(model)
    return [f"{family_of(model).image_encoder}.*"] if is_frozen else []


def unused_towers(model: Any) -> tuple[str, ...]:
    """Return the paths of the modules that get no input in a run with images. They are not trained."""
    has_audio = is_vision_model(model) and getattr(model, "audio_config", None)
    return family_of(model).audio_modules if has_audio else ()


def why_no_images(model: Any) -> str | None:
    """Return what to tell a user whose image reaches a multimodal model in a run on text. None for any other model."""
    if not is_multimodal(model) or is_vision_model(model):
        return None
    if takes_images(model):
        return "this run trains the model on text alone. Set policy.images=true to give it images and videos."
    families = families_with(lambda family: family.image_encoder)
    return f"{family_of(model).name} models train on text alone. policy.images works with {families}."


def sees_whole_images(model: Any) -> bool:
    """Return whether the model is given images, and in some layers lets a patch see the later patches of its image."""
    return is_vision_model(model) and bool(family_of(model).whole_images(model.get_text_config()))


def check_attention(model: Any, implementation: str | None, section: str) -> None:
    """Refuse images if the model would run without a `TokenMixer`, and needs one for them."""
    if not is_vision_model(model):
        return
    text = model.get_text_config()
    if not can_pack(model):
        raise UserError(f"{section}.model_name: a {text.model_type} language model cannot be given images")
    if implementation and sees_whole_images(model):
        raise UserError(
            f"{section}.hf_config_overrides.attn_implementation: with images, {family_of(model).name} needs the "
            "library's own attention, in which an image's patches all see each other. Remove this override."
        )


def check_engine(backend: str, options: GenerationConfig, model: Any, processor: Processor | None) -> None:
    """Refuse an engine that cannot sample from this vision-language model. A text model always passes."""
    if not processor:
        return
    if options.urls or backend == "sglang":
        key = "generation.urls" if options.urls else "generation.backend"
        raise UserError(f"{key}: a vision-language model samples on the built-in engine, or on a vLLM of its own")
    text = model.get_text_config()
    has_per_layer_embeddings = bool(getattr(text, "hidden_size_per_layer_input", 0))
    if backend == "vllm" and has_per_layer_embeddings and text.pad_token_id != 0:
        raise UserError(
            "generation.backend: an image's patches get the per-layer embeddings of the pad token "
            f"({text.pad_token_id}), and in vLLM those of token 0. Set policy.hf_config_overrides.pad_token_id=0, as "
            "in the published models, or generation.backend=builtin."
        )
    tile = getattr(processor.own.image_processor, "max_image_size", None)
    if backend == "vllm" and tile and tile["longest_edge"] != (own := model.vision_config.image_size):
        raise UserError(
            f"policy.processor_kwargs.max_image_size: vLLM takes only this model's own tiles of {own} pixels. "
            "Use those, or set generation.backend=builtin."
        )

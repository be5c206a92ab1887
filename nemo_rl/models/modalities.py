"""What a run's options mean for a model that sees, or for one that does not."""

from typing import Any

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.policy import ModelConfig, PolicyConfig
from nemo_rl.data.processing import Processor
from nemo_rl.errors import UserError
from nemo_rl.models.families import family_of
from nemo_rl.models.huggingface import is_vision_model


def frozen_encoders(options: ModelConfig, model: Any) -> list[str]:
    """Patterns for their weights and layers. `model` is transformers' config."""
    is_frozen = isinstance(options, PolicyConfig) and options.freeze_vision_tower and is_vision_model(model)
    return [f"{family_of(model).image_encoder}.*"] if is_frozen else []


def check_engine(backend: str, options: GenerationConfig, model: Any, processor: Processor | None) -> None:
    """Refuse an engine that cannot sample from this vision-language model. A text model always passes."""
    if not processor:
        return
    if options.urls or backend == "sglang":
        key = "generation.urls" if options.urls else "generation.backend"
        raise UserError(f"{key}: a vision-language model samples on the built-in engine, or on a vLLM of its own")
    tile = getattr(processor.own.image_processor, "max_image_size", None)
    if backend == "vllm" and tile and tile["longest_edge"] != (own := model.vision_config.image_size):
        raise UserError(
            f"policy.processor_kwargs.max_image_size: vLLM takes only this model's own tiles of {own} pixels. "
            "Use those, or set generation.backend=builtin."
        )

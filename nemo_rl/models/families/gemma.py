"""The Gemma families."""

from typing import Any

from nemo_rl.models.families.family import Family, PlainAttention


def _gemma4_whole_images(config: Any) -> tuple[str, ...]:
    return ("sliding_attention",) if config.use_bidirectional_attention == "vision" else ()


FAMILIES = [
    Family("Gemma 2", ("gemma2",), attention=PlainAttention(cap="attn_logit_softcapping"), norm_offset=1.0),
    Family(
        "Gemma 3",
        ("gemma3", "gemma3_text"),
        norm_offset=1.0,
        image_encoder="model.vision_tower",
        whole_images=lambda config: ("sliding_attention", "full_attention"),
        published_prefixes={"vision_tower.": "vision_tower.vision_model."},
    ),
    Family(
        "Gemma 4",
        ("gemma4", "gemma4_text"),
        attention=None,
        experts_per_token="top_k_experts",
        image_encoder="model.vision_tower",
        whole_images=_gemma4_whole_images,
        audio_modules=("model.audio_tower", "model.embed_audio"),
    ),
]

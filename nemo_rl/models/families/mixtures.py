"""The mixtures of experts gpt-oss, DeepSeek-V3 and GLM-4 MoE."""

from nemo_rl.models.families.family import INPUTS, OUTPUTS, Family
from nemo_rl.models.families.llama import ATTENTION

# Every rank computes the small latent vectors, and expands them into its own heads.
_LATENT_ATTENTION = {"q_proj": OUTPUTS, "q_b_proj": OUTPUTS, "kv_b_proj": OUTPUTS, "o_proj": INPUTS}

FAMILIES = [
    Family("gpt-oss", ("gpt_oss",), blocks={"GptOssAttention": ATTENTION | {"sinks": OUTPUTS}}),
    Family(
        "DeepSeek-V3",
        ("deepseek_v3",),
        blocks={"DeepseekV3Attention": _LATENT_ATTENTION},
        engine_settings=lambda config: {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    ),
    Family("GLM-4 MoE", ("glm4_moe",)),
]

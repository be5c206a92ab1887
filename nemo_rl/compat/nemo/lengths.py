"""The rules for NeMo RL's limits on the tokens of a sample, a prompt and a response."""

from nemo_rl.compat.recipe import View
from nemo_rl.compat.rules import Values

# For each engine but vLLM, the key under `policy.generation` that limits a prompt plus its response.
_ENGINE_LIMITS = {
    "sglang": "sglang_cfg.context_length",
    "trtllm": "trtllm_cfg.max_model_len",
    "megatron": "mcore_generation_config.max_model_len",
}


def max_seq_len(view: View) -> int:
    """Return the most tokens in a sample. Where NeMo RL samples, it is the engine's limit that ends a response."""
    engine_limit = None
    if view.algorithm not in ("sft", "dpo", "rm"):
        key = _ENGINE_LIMITS.get(view["policy.generation.backend"], "vllm_cfg.max_model_len")
        engine_limit = view[f"policy.generation.{key}"]
    return engine_limit or view["policy.max_total_sequence_length"]


def sample_length(tokens: int, view: View) -> int:
    return max_seq_len(view)


def input_length(tokens: int, view: View) -> Values:
    if view.algorithm in ("sft", "dpo", "rm"):
        limit = None if tokens == max_seq_len(view) else tokens
        return {"data.tokenization.max_length": limit, "data.tokenization.truncation_side": None}
    return {"data.max_prompt_length": _prompt_length(tokens, view), "policy.max_seq_len": max_seq_len(view)}


def _prompt_length(tokens: int, view: View) -> int | None:
    """Return the limit on a prompt, or None for our default, which is what the limit on a response leaves."""
    if tokens >= max_seq_len(view) and not response_length(view["policy.generation.max_new_tokens"], view):
        return None
    return min(tokens, max_seq_len(view) - 1)


def response_length(tokens: int, view: View) -> int | None:
    is_needed = view.algorithm in ("grpo", "ppo") and view[f"{view.algorithm}.reward_shaping.enabled"]
    return min(tokens, max_seq_len(view) - 1) if is_needed or tokens < max_seq_len(view) else None


def scaled_context(factor: float, view: View) -> Values:
    """Translate RoPE's scaling factor, and lengthen the model's context by it, which a launch compares with."""
    values = {"ROLE.hf_config_overrides.rope_scaling.factor": factor}
    original = view[".hf_config_overrides.rope_scaling.original_max_position_embeddings"]
    if original and not view[".hf_config_overrides.max_position_embeddings"]:
        values["ROLE.hf_config_overrides.max_position_embeddings"] = round(original * factor)
    return values

"""Keys that are accepted only so that configs written for NVIDIA's NeMo RL load. No run reads them."""

# Each key with the reason that the warning gives.
IGNORED_KEYS = {
    "checkpoint.map_location": "each shard is loaded onto the device that holds it",
    "data.pin_memory": "rows are tokenised before the first step",
    "data.prefetch_factor": "rows are tokenised before the first step",
    "data.tokenization.padding_side": "samples are packed, not padded",
    "generation.early_stopping": "no engine does beam search",
    "generation.length_penalty": "no engine does beam search",
    "generation.pad_token_id": "no engine pads",
    "generation.vllm_cfg.trust_remote_code": "policy.trust_remote_code decides for vLLM too",
    "policy.megatron_cfg.optimizer.type": "`optimizer` in the algorithm's section chooses the optimizer",
    "ppo.critic.megatron_cfg.optimizer.type": "ppo.critic.optimizer chooses the optimizer",
}

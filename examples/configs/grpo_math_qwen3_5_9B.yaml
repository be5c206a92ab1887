# Qwen3.5-9B on GSM8K, planned for one node of 8 x 80 GB. It has not run at this size.
# Three of every four layers are Gated DeltaNet. The data has no images, so the vision tower does not change.
#   uv run --extra vllm examples/run_grpo_math.py --config examples/configs/grpo_math_qwen3_5_9B.yaml
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math_8B.yaml
name: grpo-gsm8k-qwen3.5-9B

policy:
  model_name: Qwen/Qwen3.5-9B

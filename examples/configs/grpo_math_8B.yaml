# Qwen3-8B on GSM8K, planned for one node of 8 x 80 GB. It has not run at this size.
#   uv run --extra vllm examples/run_grpo_math.py --config examples/configs/grpo_math_8B.yaml
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math_1B.yaml
name: grpo-gsm8k-8B

cluster:
  gpus_per_node: 8

policy:
  model_name: Qwen/Qwen3-8B
  max_seq_len: 4096

generation:
  max_new_tokens: 3072

grpo:
  num_prompts_per_step: 128

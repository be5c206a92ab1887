# Qwen2.5-7B-Instruct on GSM8K with QLoRA, planned for one GPU of 24 GB. It has not run at this size.
#   uv run --extra bitsandbytes examples/run_grpo_math.py --config examples/configs/grpo_math_7B_qlora.yaml
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math_1B.yaml
name: grpo-gsm8k-7B-qlora

policy:
  model_name: Qwen/Qwen2.5-7B-Instruct
  max_seq_len: 4096
  lora:
    rank: 16
    alpha: 32
    load_in_4bit: true

generation:
  backend: builtin  # which samples with the trainer's 4-bit weights
  max_new_tokens: 3584
  max_num_seqs: 16

grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  learning_rate: 1e-5

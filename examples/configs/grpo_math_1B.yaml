# Qwen2.5-1.5B-Instruct on GSM8K, sized for one 80 GB GPU or more. It needs the vllm extra:
#   uv run --extra vllm examples/run_grpo_math.py --config examples/configs/grpo_math_1B.yaml
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: grpo-gsm8k-1.5B

cluster:
  gpus_per_node: 1

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_seq_len: 1024

data:
  dataset_name: openai/gsm8k
  subset: main
  val_dataset_key: test
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.

generation:
  backend: vllm
  max_new_tokens: 512

grpo:
  num_prompts_per_step: 32
  num_generations_per_prompt: 16
  max_num_epochs: 2
  learning_rate: 1e-6
  warmup_steps: 10
  kl_coeff: 0.001
  val_period: 20
  env:
    num_workers: 4

checkpoint:
  save_freq: 50
  export_final: true

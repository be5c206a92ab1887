# Qwen2.5-1.5B-Instruct on GSM8K with a critic of its own size, for two 80 GB GPUs or more. It needs the vllm extra:
#   uv run --extra vllm examples/run_ppo.py --config examples/configs/ppo_1B.yaml
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: ppo-gsm8k-1.5B

cluster:
  gpus_per_node: 2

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

ppo:
  num_prompts_per_step: 512
  global_batch_size: 128
  max_num_epochs: 10
  learning_rate: 1e-6
  value_learning_rate: 1e-5
  critic_warmup: 5
  val_period: 10
  kl_reward:
    coeff: 0.001
  critic:
    global_batch_size: 128
  env:
    num_workers: 4

checkpoint:
  export_final: true

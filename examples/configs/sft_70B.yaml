# Llama 3.1 70B learns to chat on UltraChat, planned for 4 nodes of 8 x 80 GB. It has not run at this size.
#   uv run --extra megatron examples/run_sft.py --config examples/configs/sft_70B.yaml cluster.ray.address=HOST:6379
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: sft_1B.yaml
name: sft-ultrachat-70B

cluster:
  num_nodes: 4
  gpus_per_node: 8

policy:
  model_name: meta-llama/Llama-3.1-70B
  chat_template: meta-llama/Llama-3.1-70B-Instruct
  megatron_cfg:
    enabled: true
    tensor_model_parallel_size: 8
    pipeline_model_parallel_size: 4

sft:
  global_batch_size: 256
  learning_rate: 5e-6

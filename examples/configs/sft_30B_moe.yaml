# Qwen3-30B-A3B learns to chat on UltraChat, planned for 2 nodes of 8 x 80 GB. It has not run at this size.
# Every node needs Transformer Engine, or the experts run one at a time. `nemo-rl doctor` says how to build it.
#   uv run --extra megatron --group transformer-engine examples/run_sft.py --config examples/configs/sft_30B_moe.yaml cluster.ray.address=HOST:6379
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: sft_1B.yaml
name: sft-ultrachat-30B-A3B

cluster:
  num_nodes: 2
  gpus_per_node: 8

policy:
  model_name: Qwen/Qwen3-30B-A3B-Base
  megatron_cfg:
    enabled: true
    pipeline_model_parallel_size: 2
    expert_model_parallel_size: 8

sft:
  global_batch_size: 256
  learning_rate: 1e-5

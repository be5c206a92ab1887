# gpt-oss-20b learns to chat on UltraChat with LoRA, planned for 2 x 80 GB or more. It has not run at this size.
# Its experts are published in MXFP4. They are read as ordinary weights, and the adapter is on the attention layers.
#   uv run examples/run_sft.py --config examples/configs/sft_gpt_oss_20B.yaml
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: sft_1B.yaml
name: sft-ultrachat-gpt-oss-20B

cluster:
  gpus_per_node: 2

policy:
  model_name: openai/gpt-oss-20b
  lora:
    rank: 16
    alpha: 32

sft:
  global_batch_size: 64
  learning_rate: 2e-4

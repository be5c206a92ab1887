# Qwen2.5-1.5B, a base model, learns to chat on UltraChat. Sized for one 80 GB GPU or more.
#   uv run examples/run_sft.py --config examples/configs/sft_1B.yaml
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: sft-ultrachat-1.5B

cluster:
  gpus_per_node: 1

policy:
  model_name: Qwen/Qwen2.5-1.5B
  max_seq_len: 4096

data:
  dataset_name: HuggingFaceH4/ultrachat_200k
  dataset_key: train_sft
  val_dataset_key: test_sft

sft:
  global_batch_size: 128
  max_num_epochs: 1
  learning_rate: 2e-5
  lr_schedule: cosine
  warmup_ratio: 0.03
  val_period: 200
  val_batches: 8

checkpoint:
  export_final: true

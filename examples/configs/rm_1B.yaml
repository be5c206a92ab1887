# A reward model from Qwen2.5-1.5B-Instruct on UltraFeedback. Sized for one 80 GB GPU or more.
#   uv run examples/run_rm.py --config examples/configs/rm_1B.yaml
# To go on from sft_1B.yaml: policy.model_name=results/sft-ultrachat-1.5B
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: rm-ultrafeedback-1.5B

cluster:
  gpus_per_node: 1

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  max_seq_len: 2048

data:
  dataset_name: HuggingFaceH4/ultrafeedback_binarized
  dataset_key: train_prefs
  val_dataset_key: test_prefs

rm:
  global_batch_size: 128
  max_num_epochs: 1
  learning_rate: 1e-5
  center_coeff: 0.01
  lr_schedule: cosine
  warmup_ratio: 0.1
  val_period: 100

checkpoint:
  export_final: true

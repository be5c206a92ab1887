# A small model learns to score the right sum above a typical mistake, in a few minutes on a CPU.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: rm-arithmetic

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset_name: generated:arithmetic-preferences
  val_dataset_key: test

rm:
  global_batch_size: 32
  max_num_steps: 20
  learning_rate: 1e-4
  lr_schedule: cosine

checkpoint:
  export_final: true

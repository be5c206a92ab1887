# A small model learns to answer sums in one short sentence, in a few minutes on a CPU.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: sft-arithmetic

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset_name: generated:arithmetic-replies
  val_dataset_key: test

sft:
  global_batch_size: 32
  max_num_steps: 20
  warmup_steps: 2
  lr_schedule: cosine

checkpoint:
  export_final: true

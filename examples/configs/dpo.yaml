# A small model learns to prefer the right sum to a typical mistake, in a few minutes on a CPU.
# To go on from SFT: policy.model_name=results/sft-arithmetic
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: dpo-arithmetic

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset_name: generated:arithmetic-preferences
  val_dataset_key: test

dpo:
  global_batch_size: 32
  max_num_steps: 12
  learning_rate: 1e-5

checkpoint:
  export_final: true

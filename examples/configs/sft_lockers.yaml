# The warm-up for grpo_lockers.yaml: a small model sees how a tool is called.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: sft-lockers

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset_class: examples/agents/lockers.py:demonstrations
  dataset_name: warm-up

sft:
  global_batch_size: 10
  learning_rate: 2e-4
  lr_schedule: cosine

checkpoint:
  export_final: true
  save_optimizer: false

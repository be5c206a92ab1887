# A small model learns to answer sums as a larger one of its family does, in minutes on a CPU.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: distill-arithmetic

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset_name: generated:arithmetic
  val_dataset_key: test

generation:
  backend: builtin
  max_new_tokens: 20

distill:
  teacher:
    model_name: HuggingFaceTB/SmolLM2-360M-Instruct
  num_prompts_per_step: 8
  max_num_steps: 10
  learning_rate: 1e-5
  val_batches: 8

checkpoint:
  export_final: true

# The quick start: a small model learns two-digit sums in a few minutes on a CPU.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: grpo-arithmetic-seed${seed}
seed: 42

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset_name: generated:arithmetic
  val_dataset_key: test

generation:
  backend: builtin
  max_new_tokens: 20

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 20
  learning_rate: 1e-5

checkpoint:
  export_final: true

# A small model learns two-digit sums with a critic, in minutes on a CPU.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: ppo-arithmetic

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  dataset_name: generated:arithmetic
  val_dataset_key: test

generation:
  backend: builtin
  max_new_tokens: 20

ppo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 6
  max_num_steps: 15
  learning_rate: 1e-5
  value_learning_rate: 1e-5

checkpoint:
  export_final: true

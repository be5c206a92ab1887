# A small model learns to call a tool and report its result, on a CPU. Run sft_lockers.yaml first.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
name: grpo-lockers

policy:
  model_name: results/sft-lockers

data:
  dataset_class: examples/agents/lockers.py:questions
  dataset_name: train
  val_dataset_name: test

generation:
  backend: builtin
  max_new_tokens: 40

grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 8
  learning_rate: 1e-5
  env:
    name: math
    tools: [examples/agents/lockers.py:look_up]
    max_turns: 2

# Tools from a YAML file.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: tools

data:
  dataset_class: examples/agents/lockers.py:questions
  dataset_name: train

grpo:
  env:
    name: math
    tools: [examples/agents/tools.yaml]
    max_turns: 2

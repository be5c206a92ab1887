# Tools from a YAML file.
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

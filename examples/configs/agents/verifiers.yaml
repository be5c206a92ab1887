# A task set of verifiers, with its own tasks and rewards. The first run builds a Python environment for verifiers.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: verifiers

data:
  dataset_name: generated:environment

grpo:
  env:
    name: verifiers
    verifiers:
      id: examples/agents/sums_taskset.py
      args: {taskset: {count: 16}}

# An agent of your own. It needs the package openai, which `uv run --with openai` adds.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: agent

data:
  dataset_name: generated:arithmetic

grpo:
  env:
    agent: examples/agents/agent.py:think_twice

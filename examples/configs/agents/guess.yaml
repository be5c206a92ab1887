# An environment of your own.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: guess

data:
  dataset_class: examples/agents/guess.py:rows

grpo:
  env:
    name: examples/agents/guess.py:Guess
    max_turns: 3

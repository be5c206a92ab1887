# An environment of your own.
defaults: base.yaml
name: guess

data:
  dataset_class: examples/agents/guess.py:rows

grpo:
  env:
    name: examples/agents/guess.py:Guess
    max_turns: 3

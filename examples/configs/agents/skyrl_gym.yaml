# An environment of skyrl-gym, on rows in SkyRL's form. It needs the extra skyrl-gym.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: skyrl-gym

data:
  dataset_name: examples/agents/data/skyrl_gym.jsonl

grpo:
  env:
    name: skyrl_gym
    max_turns: 2

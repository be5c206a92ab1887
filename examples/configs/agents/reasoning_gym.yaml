# A task of reasoning-gym. It needs the extra reasoning-gym.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: reasoning-gym

data:
  dataset_name: generated:reasoning-gym/chain_sum?max_terms=2&max_digits=2

grpo:
  env:
    name: reasoning_gym

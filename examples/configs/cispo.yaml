# CISPO (MiniMax 2025): the ratio is a clipped weight, so that no token loses its gradient.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math.yaml
name: cispo-arithmetic-seed${seed}

grpo:
  global_batch_size: 32
  loss: {name: cispo}

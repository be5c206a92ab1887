# SAPO (Gao et al. 2025): a smooth gate in place of the clip.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math.yaml
name: sapo-arithmetic-seed${seed}

grpo:
  global_batch_size: 32
  loss: {name: sapo}

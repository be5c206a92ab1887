# GSPO (Zheng et al. 2025): one ratio for each response, within narrow bounds.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math.yaml
name: gspo-arithmetic-seed${seed}

grpo:
  global_batch_size: 32
  loss: {name: gspo, clip_low: 3e-4, clip_high: 4e-4}

# DAPO (Yu et al. 2025): a higher upper clip, only groups with a signal, and a soft penalty on length.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math.yaml
name: dapo-arithmetic-seed${seed}

grpo:
  global_batch_size: 32
  loss: {clip_low: 0.2, clip_high: 0.28}
  dynamic_sampling: {mode: filter, max_rounds: 10}
  shaping: {overlong_buffer: 4} # a fifth of generation.max_new_tokens, as in the paper

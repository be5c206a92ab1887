# Dr. GRPO (Liu et al. 2025): GRPO without its biases towards easy prompts and long wrong answers.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math.yaml
name: dr_grpo-arithmetic-seed${seed}

grpo:
  advantage: {normalize: false}
  loss: {aggregation: constant}

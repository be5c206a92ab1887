# ReMax (Li et al. 2024): REINFORCE, with the prompt's greedy response as the baseline.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math.yaml
name: remax-arithmetic-seed${seed}

grpo:
  advantage: {name: remax}
  loss: {name: policy_gradient}

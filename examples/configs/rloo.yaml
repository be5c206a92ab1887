# RLOO (Ahmadian et al. 2024): REINFORCE, with the group's other responses as the baseline.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math.yaml
name: rloo-arithmetic-seed${seed}

grpo:
  advantage: {name: rloo}
  loss: {name: policy_gradient, aggregation: sequence_sum}

# REINFORCE++ (Hu et al. 2025): returns with a KL cost, standardised over the whole step. It needs no groups.
# yaml-language-server: $schema=../../nemo_rl/config/schema.json
defaults: grpo_math.yaml
name: reinforce_plus_plus-arithmetic-seed${seed}

grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 1
  advantage: {name: reinforce++}
  kl_reward: {coeff: 0.001}

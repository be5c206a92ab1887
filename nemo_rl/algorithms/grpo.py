"""GRPO (Shao et al. 2024): sample a group of responses to each prompt, and move towards the better ones.

    for each step:                                                      rl/loop.py
        sample a group of responses to each prompt, and score them      rollouts/
        A = (reward - the group's mean) / the group's deviation         advantages/formulas.py: grpo
        for each minibatch, minimise over its tokens:                   rl/actor.py
            ratio = policy(token) / policy before the step(token)
            -min(ratio * A, clip(ratio, 1 - eps, 1 + eps) * A)          losses/surrogates.py: ppo_clip
            + kl_coeff * KL(policy || reference)                        losses/penalties.py

RLOO, REINFORCE++, GSPO, CISPO and the other methods without a critic name another function in those files.
"""

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.kl_reward import KLReward
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.config.run import RunConfig
from nemo_rl.runtime.rl.method import Method


def method(config: RunConfig) -> Method:
    options = config.grpo
    return Method(
        kl_reward=KLReward.of(options.kl_reward),
        estimator=Estimator.of(options.advantage, "grpo"),
        loss=PolicyGradientLoss.of(options, "grpo", config.generation.max_new_tokens),
    )

"""On-policy distillation (Agarwal et al. 2024): the student samples, and a teacher scores each of its tokens.

It is GRPO with the KL divergence from the teacher as one more term, and then needs no reward:

    k1:    each token's A -= coeff * (log student(token) - log teacher(token))      losses/policy_gradient.py
    full:  each token's loss += coeff * KL(student || teacher), over the vocabulary
"""

from dataclasses import replace

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.kl_reward import KLReward
from nemo_rl.algorithms.losses.penalties import Exact
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.config.run import RunConfig
from nemo_rl.runtime.rl.method import Method


def method(config: RunConfig) -> Method:
    options, teacher = config.distill, config.distill.teacher
    loss = PolicyGradientLoss.of(options, "distill", config.generation.max_new_tokens)
    if teacher.estimator == "full":
        loss = loss.plus(Exact(teacher.coeff, "teacher_kl"))
    else:
        loss = replace(loss, teacher_coeff=teacher.coeff)
    return Method(
        kl_reward=KLReward.of(options.kl_reward),
        estimator=Estimator.of(options.advantage, "distill"),
        loss=loss,
    )

"""PPO (Schulman et al. 2017): a critic predicts each token's return, and the policy moves towards what beats it."""

from nemo_rl.algorithms.advantages import GAE
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.algorithms.losses.value import ValueLoss
from nemo_rl.algorithms.result import RunResult
from nemo_rl.algorithms.rl.kl_reward import KLReward
from nemo_rl.algorithms.rl.launch import launch
from nemo_rl.algorithms.rl.loop import Method
from nemo_rl.config.run import RunConfig


def train(config: RunConfig) -> RunResult:
    options, gae = config.ppo, config.ppo.advantage
    method = Method(
        estimator=GAE(gae.gamma, gae.lam, gae.whiten),
        loss=PolicyGradientLoss.of(options),
        value_loss=ValueLoss(options.value_clip_ratio),
        kl_reward=KLReward(options.kl_reward) if options.kl_reward.coeff else None,
        first_update=options.critic_warmup + 1,
    )
    return launch(config, method)

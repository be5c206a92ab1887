"""PPO (Schulman et al. 2017): a critic predicts each token's return, and the policy moves towards what beats it."""

from dataclasses import replace

from nemo_rl.algorithms.losses.value import ValueLoss
from nemo_rl.algorithms.result import RunResult
from nemo_rl.algorithms.rl.launch import launch
from nemo_rl.algorithms.rl.method import Method
from nemo_rl.config.run import RunConfig


def train(config: RunConfig) -> RunResult:
    value_loss, first_update = ValueLoss(config.ppo.value_clip_ratio), config.ppo.critic_warmup + 1
    return launch(config, replace(Method.of(config), value_loss=value_loss, first_update=first_update))

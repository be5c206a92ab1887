"""PPO (Schulman et al. 2017): a critic predicts each token's return, and the policy moves towards what beats it."""

from dataclasses import replace

from nemo_rl.algorithms.losses.value import ValueLoss
from nemo_rl.algorithms.rl.launch import launch
from nemo_rl.algorithms.rl.method import Method
from nemo_rl.algorithms.running.result import RunResult
from nemo_rl.config.run import RunConfig


def train(config: RunConfig) -> RunResult:
    method, options = Method.of(config), config.ppo
    value_loss = ValueLoss(options.value_clip_ratio, method.loss.aggregation)
    return launch(config, replace(method, value_loss=value_loss, first_update=options.critic_warmup + 1))

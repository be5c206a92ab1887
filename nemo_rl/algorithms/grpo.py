"""GRPO (Shao et al. 2024): sample a group of responses to each prompt, and move towards the better ones."""

from nemo_rl.algorithms.advantages import grpo_advantages
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.algorithms.result import RunResult
from nemo_rl.algorithms.rl.launch import launch
from nemo_rl.algorithms.rl.loop import Method
from nemo_rl.config.run import RunConfig


def train(config: RunConfig) -> RunResult:
    return launch(config, Method(grpo_advantages, PolicyGradientLoss.of(config.grpo)))

"""GRPO (Shao et al. 2024): sample a group of responses to each prompt, and move towards the better ones.

Every method without a critic is a choice of its estimator (advantages/formulas.py) and loss (losses/surrogates.py).
"""

from nemo_rl.algorithms.rl.launch import launch
from nemo_rl.algorithms.rl.method import Method
from nemo_rl.algorithms.running.result import RunResult
from nemo_rl.config.run import RunConfig


def train(config: RunConfig) -> RunResult:
    return launch(config, Method.of(config))

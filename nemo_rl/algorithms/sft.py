"""Supervised fine-tuning: raise the likelihood of the assistant's turns, or of plain text."""

from nemo_rl.algorithms.losses.likelihood import NegativeLogLikelihood
from nemo_rl.algorithms.running.result import RunResult
from nemo_rl.algorithms.supervised.launch import Method, launch
from nemo_rl.config.run import RunConfig
from nemo_rl.data.shapes import Shapes


def train(config: RunConfig) -> RunResult:
    return launch(config, Method(Shapes.demonstration, config.sft.train_on, NegativeLogLikelihood()))

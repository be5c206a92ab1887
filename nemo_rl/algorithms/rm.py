"""A reward model: a sequence classifier that scores the chosen response above the rejected."""

from nemo_rl.algorithms.losses.preference import BradleyTerryLoss
from nemo_rl.algorithms.running.result import RunResult
from nemo_rl.algorithms.supervised.launch import Method, launch
from nemo_rl.config.run import RunConfig
from nemo_rl.data.shapes import Shapes


def train(config: RunConfig) -> RunResult:
    return launch(config, Method(Shapes.pair, "score", BradleyTerryLoss(config.rm.center_coeff)))

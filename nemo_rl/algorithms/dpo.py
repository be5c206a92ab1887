"""DPO (Rafailov et al. 2023): make the chosen response likelier than the rejected, against the initial model."""

from nemo_rl.algorithms.losses.preference import DPOLoss
from nemo_rl.algorithms.running.result import RunResult
from nemo_rl.algorithms.supervised.launch import Method, launch
from nemo_rl.config.run import RunConfig
from nemo_rl.data.shapes import Shapes


def train(config: RunConfig) -> RunResult:
    return launch(config, Method(Shapes.pair, "all", DPOLoss(config.dpo), needs_reference=True))

"""DPO (Rafailov et al. 2023): make the chosen response likelier than the rejected, against the initial model.

Each step of supervised/loop.py minimises, over a batch's pairs:

    reward(response) = beta * (log policy(response) - log reference(response))
    -log sigmoid(reward(chosen) - reward(rejected))
"""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from nemo_rl.algorithms.losses.pairs import PairLoss, Pairs, comparison
from nemo_rl.algorithms.losses.penalties import k3
from nemo_rl.batch import Batch
from nemo_rl.config.run import RunConfig
from nemo_rl.config.supervised import DPOConfig
from nemo_rl.data.shapes import Shapes
from nemo_rl.models.policy.interface import Output, Outputs
from nemo_rl.runtime.supervised.method import Method


def method(config: RunConfig) -> Method:
    return Method(shape=Shapes.pair, target="all", loss=DPOLoss(config.dpo), needs_reference=True)


@dataclass(frozen=True)
class DPOLoss(PairLoss):
    options: DPOConfig
    needs: ClassVar[frozenset[Output]] = frozenset({"logprobs"})

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        options, pairs = self.options, Pairs(batch)
        logprobs, reference = outputs["logprobs"], batch["reference_logprobs"]
        is_ipo = options.preference_loss == "ipo"
        averages = is_ipo if options.preference_average_log_probs is None else options.preference_average_log_probs

        chosen, rejected = options.beta * (pairs.mean if averages else pairs.sum)(logprobs - reference)
        margin, doubt = chosen - rejected, options.label_smoothing
        if is_ipo:  # Azar et al. 2023
            preference_loss = ((margin - 0.5) / options.beta).square()
        else:
            preference_loss = -(1 - doubt) * F.logsigmoid(margin) - doubt * F.logsigmoid(-margin)

        # Two optional terms, on the chosen response alone.
        sft_loss = -(pairs.mean if options.sft_average_log_probs else pairs.sum)(logprobs)[0]
        kl = pairs.mean(k3(logprobs - reference))[0]
        loss = (
            options.preference_loss_weight * preference_loss
            + options.sft_loss_weight * sft_loss
            + options.reference_policy_kl_penalty * kl
        )
        terms = {"preference_loss": preference_loss, "sft_loss": sft_loss, "kl": kl, "loss": loss}
        return {name: pairs.spread(term) for name, term in (comparison(chosen, rejected) | terms).items()}

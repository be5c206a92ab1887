"""KTO (Ethayarajh et al. 2024): learn from responses that are each marked good or bad, with no need for pairs.

reward(response) = beta * (log policy(response) - log reference(response))
z                = the mean reward of responses behind other rows' prompts, and at least 0
loss             = the mean over the responses of   desirable_weight * sigmoid(z - reward)   if it is good,
                                                  undesirable_weight * sigmoid(reward - z)   if it is bad
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from nemo_rl.batch import Batch, Sample
from nemo_rl.errors import UserError
from nemo_rl.models.policy.interface import Loss, Outputs

if TYPE_CHECKING:
    from nemo_rl.models.policy.policy import Policy
    from nemo_rl.runtime.supervised.run import SupervisedRun


def kto(run: "SupervisedRun") -> None:
    """Train the policy on good and bad responses. The run logs, validates and saves between the steps."""
    for _ in run.steps():
        # The batch comes with its mismatched samples, and with the column `reference_logprobs`.
        batch = run.next_batch()
        run.log(run.policy.train(batch, run.loss))


@dataclass(frozen=True, kw_only=True)
class KTOLoss(Loss):
    """The loss of KTO, for a batch from `with_mismatches` that has the column `reference_logprobs`.

    A response is an episode of the batch. Its scalar `side` is 0 if it is good, and 1 if it is bad. The arguments are
    keys of the config's `kto` section, such as `KTOLoss(beta=0.05, undesirable_weight=2.0)`.
    """

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    compares_with: ClassVar[frozenset[str]] = frozenset({"reference"})
    whole_groups: ClassVar[bool] = True

    def prepare(self, batch: Batch, policy: "Policy") -> Batch:
        """Estimate the KL divergence from the reference on the mismatched samples, and return the others with it."""
        if "mismatched" not in batch.scalars:
            raise UserError("KTOLoss needs a batch from `nemo_rl.with_mismatches`.")
        is_mismatched = batch.scalars["mismatched"] != 0
        kl = 0.0
        if is_mismatched.any():
            mismatched = batch.select(is_mismatched)
            logprobs = policy.forward(mismatched, "logprobs", whole_groups=True)["logprobs"]
            log_ratio = (logprobs - mismatched["reference_logprobs"])[mismatched["trained"]]
            kl = max(0.0, float(log_ratio.double().sum()) / len(mismatched))
        batch = batch.select(~is_mismatched)
        return batch.with_scalars(kl=torch.full((len(batch),), kl, dtype=torch.float64))

    def weights(self, batch: Batch) -> Tensor:
        """The weights of a response's tokens add up to one response's share of the mean."""
        responses, _ = batch.numbered("episode")
        return batch.spread(1 / (responses * batch.sum_per_episode(torch.ones(batch.num_tokens))))

    def terms(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        log_ratio = batch.sum_per_episode((outputs["logprobs"] - batch["reference_logprobs"]).double())
        is_good = batch.scalars["side"] == 0
        gain = self.beta * (log_ratio - batch.scalars["kl"])
        margin = torch.where(is_good, gain, -gain)
        weight = torch.where(is_good, self.desirable_weight, self.undesirable_weight)
        terms = {
            "loss": weight * torch.sigmoid(-margin),
            "accuracy": (1 + margin.sign()) / 2,  # a tie counts as a half
            "margin": margin,
            "kl": batch.scalars["kl"],
        }
        return {name: batch.spread(term) for name, term in terms.items()}


def with_mismatches(batch: Batch, max_length: int) -> Batch:
    """Return a batch for `KTOLoss`: these samples, and after them each group's prompt with another group's responses.

    A group gets the responses of the one before it, and the first those of the last. The new samples have the scalar
    `mismatched`, and a group of their own for each prompt. A batch of one group gets none. Other columns and
    scalars are not kept. Call it on the samples of one update, so in an RL loop on each of `run.minibatches`.

    Args:
        batch: Samples with the scalar `side`, which is 0 for a good response and 1 for a bad one.
        max_length: The number of tokens at which a mismatched sample is cut.

    Example:
        batch = run.add_logprobs(with_mismatches(batch, 1024), loss)
    """
    if "side" not in batch.scalars:
        raise UserError("with_mismatches needs the scalar `side`: 0 for a good response, and 1 for a bad one.")
    tokens = [row.numpy() for row in batch.rows("tokens")]
    trained = [row.numpy() for row in batch.rows("trained")]
    starts = [int(mask.argmax()) for mask in trained]
    sides = batch.scalars["side"].tolist()
    _, group_of = batch.numbered("group")
    episodes, episode_of = batch.numbered("episode")

    samples = []
    for index, (group, episode) in enumerate(zip(group_of.tolist(), episode_of.tolist(), strict=True)):
        scalars = {"side": sides[index], "mismatched": 0}
        samples.append(Sample(tokens[index], trained[index], group, episode, scalars=scalars))

    groups = batch.groups()
    if len(groups) == 1:
        return Batch.from_samples(samples)
    for index, (first, *_) in enumerate(groups):
        prompt = tokens[first][: starts[first]].tolist()
        # A response of several samples is stood for by its last.
        for other in {samples[other].episode: other for other in groups[index - 1]}.values():
            # It ends before any image, as in a tool's result, because the cut must not go through one.
            text = takewhile(lambda token: token >= 0, tokens[other][starts[other] :].tolist())
            response = list(text)[: max(1, max_length - len(prompt))]
            mask = [False] * len(prompt) + trained[other][starts[other] :][: len(response)].tolist()
            scalars = {"side": sides[other], "mismatched": 1}
            group = len(groups) + index
            samples.append(Sample(prompt + response, mask, group, episodes + len(samples), scalars=scalars))
    return Batch.from_samples(samples)

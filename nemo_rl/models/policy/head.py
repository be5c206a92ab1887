"""The output head: from final hidden states to per-token log-probs, entropies, values or divergences."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.huggingface import LogitTransform
from nemo_rl.models.policy.collectives import Group, size, sum_parts
from nemo_rl.models.policy.interface import Outputs
from nemo_rl.models.policy.reference_states import Projection
from nemo_rl.models.policy.row import Row
from nemo_rl.models.policy.vocabulary import Vocabulary, VocabularyReduction


@dataclass(frozen=True)
class Head:
    """Computes the outputs that a row needs at its trained tokens.

    All ranks of the tensor and context groups get the same outputs. In the backward pass, each tensor-parallel rank
    gets only a part of the gradient of `hidden`, and of a scalar head's weights.
    """

    transform: LogitTransform
    temperature: float
    tokens: range | None  # this rank's share of the vocabulary, or None for a scalar head
    tensor: Group = None
    context: Group = None
    saves_memory: bool = False  # whether the backward pass computes all logits again, as under gradient checkpointing

    def __call__(self, row: Row, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Outputs:
        states = hidden.index_select(0, row.states)
        if self.tokens is None:  # in fp32, as half precision would round a value to two or three digits
            values = F.linear(states.float(), weight.float())[:, 0] + (0 if bias is None else bias)
            outputs = dict.fromkeys(row.needs, sum_parts(values / size(self.tensor), self.tensor))
        else:
            real = weight if len(weight) == len(self.tokens) else weight[: len(self.tokens)]  # Megatron pads it
            outputs = self._over_the_vocabulary(row, states, Projection(real, bias, self.transform, self.temperature))
        count = int(row.batch["trained"].sum())
        # Each context-parallel rank fills in its own tokens, so the sum has all of them.
        return {
            name: sum_parts(output.new_zeros(count).index_copy(0, row.places, output), self.context)
            for name, output in outputs.items()
        }

    def _over_the_vocabulary(self, row: Row, states: Tensor, projection: Projection) -> Outputs:
        assert self.tokens is not None
        if row.record_into:
            row.record_into.keep(states, projection)
            return {}
        kept = row.kept._replace(tokens=row.kept.tokens - self.tokens.start) if row.kept else None
        keeps_logits = torch.is_grad_enabled() and not self.saves_memory
        vocabulary = Vocabulary(
            self.transform,
            self.temperature,
            with_entropy="entropy" in row.needs,
            group=self.tensor,
            kept=kept,
            keeps_logits=keeps_logits,
            with_greedy="is_greedy" in row.needs,
        )
        targets = row.targets - self.tokens.start
        results = VocabularyReduction.apply(states, projection.weight, projection.bias, targets, vocabulary)
        named = zip(("logprobs", "entropy", "is_greedy"), results, strict=False)
        outputs = {name: result for name, result in named if name in row.needs}
        if "squared_probs" in row.needs:  # at half the temperature, a token's probability is p² / Σ p²
            colder = vocabulary._replace(temperature=self.temperature / 2, with_entropy=False, with_greedy=False)
            squared, *_ = VocabularyReduction.apply(states, projection.weight, projection.bias, targets, colder)
            outputs["squared_probs"] = (2 * results[0] - squared).exp()
        return outputs | {
            name: each.divergence(states, projection, self.tensor) for name, each in row.references.items()
        }

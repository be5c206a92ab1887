"""A model as a function from a micro-batch to its per-token outputs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.models.attention import TreeAttention, hidden_states, use_our_attention
from nemo_rl.models.huggingface import LogitTransform, can_pack, is_classifier
from nemo_rl.models.policy.dtensor.vocabulary import VocabularyReduction
from nemo_rl.models.policy.interface import Output, Outputs
from nemo_rl.models.prefix_tree import PrefixTree


class Scorer(nn.Module):
    """Body and head under one `forward`, which FSDP needs in order to gather a head that is never called."""

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model = model
        self._temperature = temperature
        self._transform = LogitTransform.of(model.config)
        self._is_scalar = is_classifier(model.config)
        self._packed = can_pack(model.config)
        self._adopt_attention()

    def forward(self, sequences: Sequence[Tensor], trained: Sequence[Tensor], needs: frozenset[Output]) -> Outputs:
        device = next(self.parameters()).device
        # The shift by one: token t is scored from the state at t - 1, so a sequence's last token is never run.
        shift = int("scores" not in needs)
        hidden, paths = self._run([tokens[: max(1, len(tokens) - shift)] for tokens in sequences], device)
        scored = [mask.nonzero()[:, 0] for mask in trained]
        states = hidden.index_select(
            0, torch.cat([p[at - shift] for p, at in zip(paths, scored, strict=True)]).to(device)
        )
        if self._is_scalar:  # in fp32, as half precision would round a value to two or three digits
            (name,), score = needs, self.model.score
            return {
                name: F.linear(states.float(), score.weight.float())[:, 0] + (0 if score.bias is None else score.bias)
            }
        head = self.model.get_output_embeddings()
        targets = torch.cat([tokens[at] for tokens, at in zip(sequences, scored, strict=True)]).to(device)
        logprobs, entropy = VocabularyReduction.apply(
            states,
            head.weight,
            head.bias,
            targets,
            self._transform,
            self._temperature,
            "entropy" in needs,
        )
        return {name: output for name, output in (("logprobs", logprobs), ("entropy", entropy)) if name in needs}

    def _run(self, sequences: Sequence[Tensor], device: torch.device) -> tuple[Tensor, list[Tensor]]:
        """Hidden states, and where each sequence's lie among them."""
        if self._packed:
            tree = PrefixTree.of(sequences)
            attend = TreeAttention(tree, device)
            return hidden_states(self.model, tree.tokens.to(device), tree.positions.to(device), attend), tree.paths
        rows = pad_sequence(list(sequences), batch_first=True)  # on the right, where a causal model does not look
        hidden = self.model.base_model(input_ids=rows.to(device), use_cache=False).last_hidden_state
        return hidden.flatten(0, 1), list(torch.arange(rows.numel()).view_as(rows))

    @torch.no_grad()
    def _adopt_attention(self) -> None:
        """Switch to our attention, and refuse a model for which our body and head do not give its own logits."""
        rows = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 3]])
        expected = (self.model.base_model if self._is_scalar else self.model)(input_ids=rows, use_cache=False)[0]
        if self._packed:
            use_our_attention(self.model)
        hidden, paths = self._run(list(rows), rows.device)
        actual = hidden[torch.stack(paths)]
        if not self._is_scalar:
            actual = self._transform(self.model.get_output_embeddings()(actual))
        if (actual - expected).norm() > 1e-3 * expected.norm():
            raise UserError(
                f"models of type {self.model.config.model_type} are not supported: "
                "the library's forward pass does not reproduce their logits"
            )


def inputs_of(batch: Batch) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """A micro-batch as the scorer takes it. An empty one still runs a token, to keep the ranks' collectives in step."""
    if len(batch):
        return batch.split("tokens"), batch.split("trained")
    return [torch.zeros(1, dtype=torch.int64)], [torch.zeros(1, dtype=torch.bool)]

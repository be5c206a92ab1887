"""A micro-batch as one rank's model takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.batch import Batch
from nemo_rl.config.parallel import Layout
from nemo_rl.models.attention.hook import Attend
from nemo_rl.models.attention.prefix_tree import PrefixTree
from nemo_rl.models.attention.tree import TreeAttention
from nemo_rl.models.policy import collectives
from nemo_rl.models.policy.collectives import Group
from nemo_rl.models.policy.context_parallel import Ring, Ulysses
from nemo_rl.models.policy.divergence import Anchor
from nemo_rl.models.recipe import Recipe


@dataclass(frozen=True)
class Row:
    batch: Batch
    needs: frozenset[str]
    tokens: Tensor  # [1, this rank's share of a prefix tree], or padded samples if `attend` is None
    positions: Tensor | None
    attend: Attend | None
    # For each trained token whose state is on this rank: where that is, the token, and its place among all of them.
    states: Tensor
    targets: Tensor
    places: Tensor
    paths: Sequence[Tensor] = ()  # where each sequence lies among the flattened tokens
    anchors: dict[str, Anchor] = field(default_factory=dict)  # by the output that is the divergence from each
    keeper: Anchor | None = None  # takes this model's distributions, for another to compare with


@dataclass(frozen=True)
class RowMaker:
    device: torch.device
    packed: bool
    context: Group = None
    ring: bool = False
    multiple: int = 1  # the ranks that split our tokens again, under sequence parallelism

    @classmethod
    def of(cls, layout: Layout, recipe: Recipe, device: torch.device, context: Group) -> "RowMaker":
        packed, sizes, method = recipe.packs(), layout.sizes, layout.context_parallel_method
        if method == "auto" and sizes.context > 1:
            heads = recipe.config().get_text_config().num_attention_heads
            method = "ring" if heads % (sizes.tensor * sizes.context) else "ulysses"
        splits_sequence = packed and layout.sequence_parallel is not False
        return cls(device, packed, context, method == "ring", sizes.tensor if splits_sequence else 1)

    def __call__(self, batch: Batch, needs: frozenset[str]) -> Row:
        # An empty micro-batch still runs a token, to keep the ranks' collectives in step.
        sequences: Sequence[Tensor] = batch.split("tokens") if len(batch) else [torch.zeros(1, dtype=torch.int64)]
        masks: Sequence[Tensor] = batch.split("trained") if len(batch) else [torch.zeros(1, dtype=torch.bool)]
        # The shift by one: token t is scored from the state at t - 1, so a sequence's last token is never run.
        shift = int("scores" not in needs)
        inputs = [tokens[: max(1, len(tokens) - shift)] for tokens in sequences]
        rank, ranks = collectives.rank(self.context), collectives.size(self.context)
        if self.packed:
            tree = PrefixTree.of(inputs).padded(ranks * self.multiple)
            tokens, positions = (column[None, rank::ranks].to(self.device) for column in (tree.tokens, tree.positions))
            attend, paths = self._attention(tree), tree.paths
        else:
            tokens = pad_sequence(inputs, batch_first=True)  # on the right, where a causal model does not look
            positions, attend, paths = None, None, list(torch.arange(tokens.numel()).view_as(tokens))
        states = torch.cat([path[mask.nonzero()[:, 0] - shift] for path, mask in zip(paths, masks, strict=False)])
        places = (states % ranks == rank).nonzero()[:, 0]
        own = states[places] // ranks, batch["tokens"][batch["trained"]][places], places
        states, targets, places = (each.to(self.device) for each in own)
        return Row(batch, needs, tokens.to(self.device), positions, attend, states, targets, places, paths)

    def _attention(self, tree: PrefixTree) -> Attend:
        if self.context and self.context.size() > 1:
            return (Ring if self.ring else Ulysses)(tree, self.device, self.context)
        return TreeAttention(tree, self.device)

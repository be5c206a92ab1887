"""Turning a micro-batch into one rank's model inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.batch import NUM_KEPT, ROUTES, Batch
from nemo_rl.config.parallel import Layout
from nemo_rl.models.experts.routing import RouteReplay
from nemo_rl.models.mixing.interface import TokenMixer
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.mixing.tree import TreeMixer
from nemo_rl.models.policy import collectives
from nemo_rl.models.policy.collectives import Group
from nemo_rl.models.policy.context_parallel import ContextParallelMixer
from nemo_rl.models.policy.divergence import ReferenceStates
from nemo_rl.models.policy.sharing import sharing_keys
from nemo_rl.models.policy.vocabulary import KeptTokens
from nemo_rl.models.recipe import Recipe


@dataclass(frozen=True)
class Row:
    """One micro-batch as this rank's model takes it. Normally its samples are packed into a single row of tokens."""

    batch: Batch
    needs: frozenset[str]  # the names of the outputs to compute
    tokens: Tensor  # [1, this rank's share of a prefix tree], or padded samples if `mixer` is None
    positions: Tensor | None
    mixer: TokenMixer | None
    # These three have an entry for each trained token that this rank scores.
    states: Tensor  # the index of the hidden state that predicts it
    targets: Tensor  # its token id
    places: Tensor  # its index among all the trained tokens of the micro-batch
    paths: Sequence[Tensor] = ()  # for each sample, the indices of its tokens in the flattened row
    # The models to compute a KL from, by output name.
    references: dict[str, ReferenceStates] = field(default_factory=dict)
    record_into: ReferenceStates | None = None  # if set, the head stores its hidden states here and computes nothing
    routing: RouteReplay | None = None  # the sampler's choices of experts
    kept: KeptTokens | None = None  # the tokens that the sampler chose each target from


@dataclass(frozen=True)
class RowMaker:
    """Builds a `Row` from a micro-batch: it packs or pads the samples, and takes this context-parallel rank's share."""

    device: torch.device
    packed: bool
    context: Group = None
    ring: bool = False
    multiple: int = 1  # under sequence parallelism, the number of ranks that split this rank's tokens again
    tensor_rank: int = 0

    @classmethod
    def of(cls, layout: Layout, recipe: Recipe, device: torch.device, context: Group, tensor: Group) -> "RowMaker":
        packed = recipe.packs()
        sizes = layout.sizes
        method = layout.context_parallel_method
        if method == "auto" and sizes.context > 1:
            heads = recipe.config().get_text_config().num_attention_heads
            method = "ring" if heads % (sizes.tensor * sizes.context) else "ulysses"
        splits_sequence = packed and layout.sequence_parallel is not False
        return cls(
            device, packed, context, method == "ring", sizes.tensor if splits_sequence else 1, collectives.rank(tensor)
        )

    def __call__(self, batch: Batch, needs: frozenset[str]) -> Row:
        # An empty micro-batch still runs a token, to keep the ranks' collectives in step.
        sequences: Sequence[Tensor] = batch.split("tokens") if len(batch) else [torch.zeros(1, dtype=torch.int64)]
        masks: Sequence[Tensor] = batch.split("trained") if len(batch) else [torch.zeros(1, dtype=torch.bool)]
        # The shift by one: token t is scored from the state at t - 1, so a sequence's last token is never run.
        # A reward model's scores are the exception, because they are read at the token itself.
        shift = 0 if "scores" in needs else 1
        inputs = [tokens[: max(1, len(tokens) - shift)] for tokens in sequences]
        rank = collectives.rank(self.context)
        ranks = collectives.size(self.context)
        if self.packed:
            keys = [own[: len(tokens)] for own, tokens in zip(sharing_keys(batch), inputs, strict=False)]
            tree = PrefixTree.of(inputs, keys).padded(ranks * self.multiple)
            tokens, positions = (column[None, rank::ranks].to(self.device) for column in (tree.tokens, tree.positions))
            mixer = self._mixer(tree)
            paths = tree.paths
        else:
            tokens = pad_sequence(inputs, batch_first=True)  # on the right, where a causal model does not look
            positions = None
            mixer = None
            paths = list(torch.arange(tokens.numel()).view_as(tokens))
        states = torch.cat([path[mask.nonzero()[:, 0] - shift] for path, mask in zip(paths, masks, strict=False)])
        places = (states % ranks == rank).nonzero()[:, 0]
        return Row(
            batch=batch,
            needs=needs,
            tokens=tokens.to(self.device),
            positions=positions,
            mixer=mixer,
            states=(states[places] // ranks).to(self.device),
            targets=batch["tokens"][batch["trained"]][places].to(self.device),
            places=places.to(self.device),
            paths=paths,
            routing=self._routing(batch, paths, tokens.numel()),
            kept=self._kept(batch, batch["trained"].nonzero()[places, 0]),
        )

    def _routing(self, batch: Batch, paths: Sequence[Tensor], own_tokens: int) -> RouteReplay | None:
        """Lay the samples' routes out like this rank's tokens. Padding has none."""
        if ROUTES not in batch.columns:
            return None
        ranks = collectives.size(self.context)
        routes = batch[ROUTES].new_zeros(own_tokens * ranks, *batch[ROUTES].shape[1:])
        for path, own in zip(paths, batch.split(ROUTES), strict=False):
            routes[path[: len(own)]] = own[: len(path)]
        return RouteReplay(routes[collectives.rank(self.context) :: ranks].to(self.device), self.tensor_rank)

    def _kept(self, batch: Batch, targets: Tensor) -> KeptTokens | None:
        """`targets` has the indices in the batch's columns of the tokens that this rank scores."""
        tokens = batch.kept_tokens_of(targets)
        if tokens is None:
            return None
        counts = batch[NUM_KEPT][targets].long()
        rows = torch.repeat_interleave(counts)
        return KeptTokens(rows.to(self.device), tokens.to(self.device), (counts > 0).to(self.device))

    def _mixer(self, tree: PrefixTree) -> TokenMixer:
        if self.context and self.context.size() > 1:
            return ContextParallelMixer(tree, self.device, self.context, ring=self.ring)
        return TreeMixer(tree, self.device)

"""Turning a micro-batch into one rank's model inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.batch import NUM_KEPT, ROUTES, Batch
from nemo_rl.config.parallel import Layout
from nemo_rl.models.experts.routing import RouteReplay, Routing
from nemo_rl.models.mixing.interface import TokenMixer
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.mixing.tree import TreeMixer
from nemo_rl.models.policy import collectives
from nemo_rl.models.policy.collectives import Group
from nemo_rl.models.policy.context_parallel import ContextParallelMixer
from nemo_rl.models.policy.kept_prefix import KeptPrefix
from nemo_rl.models.policy.passes import WHOLE, Span
from nemo_rl.models.policy.reference_states import ReferenceStates
from nemo_rl.models.policy.sharing import sharing_keys
from nemo_rl.models.policy.vocabulary import KeptTokens
from nemo_rl.models.recipe import Recipe
from nemo_rl.upload import upload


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
    span: Span = WHOLE
    prefix: KeptPrefix | None = None  # if the row is a prefix, what it keeps
    # The models to compute a KL from, by output name.
    references: dict[str, ReferenceStates] = field(default_factory=dict)
    record_into: ReferenceStates | None = None  # if set, the head stores its hidden states here and computes nothing
    routing: Routing | None = None  # what replays the sampler's choices of experts, or counts the choices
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
        ranks = layout.sizes.tensor if packed and layout.sequence_parallel is not False else 1
        return cls(device, packed, context, uses_ring_attention(layout, recipe), ranks, collectives.rank(tensor))

    def __call__(
        self, batch: Batch, needs: frozenset[str], span: Span = WHOLE, earlier: Sequence[KeptPrefix] = ()
    ) -> Row:
        """Build the row for a span of the samples. `earlier` has the prefixes that the span continues."""
        shift = _shift(needs)
        if len(batch):
            inputs = _inputs(batch, needs, span)
            start = span.start
        else:  # an empty micro-batch still runs a token, to keep the ranks' collectives in step
            inputs = [torch.zeros(1, dtype=torch.int64)]
            start = 0
        rank = collectives.rank(self.context)
        ranks = collectives.size(self.context)
        if self.packed:
            keys = [own[: len(tokens)] for own, tokens in zip(sharing_keys(batch), inputs, strict=False)]
            tree = PrefixTree.of(inputs, keys, [start] * len(inputs)).padded(ranks * self.multiple)
            tokens = tree.tokens[None, rank::ranks]
            positions = upload(tree.positions[None, rank::ranks], self.device)
            kept_length = span.stop - span.start if span.stop else 0
            past = KeptPrefix(earlier if start else [], kept_length, len(tree.paths))
            mixer = self._mixer(tree, past)
            paths = tree.paths
        else:
            tokens = pad_sequence(inputs, batch_first=True)  # on the right, where a causal model does not look
            positions = None
            past = None
            mixer = None
            paths = list(torch.arange(tokens.numel()).view_as(tokens))

        is_scored = torch.zeros_like(batch["trained"]) if span.is_prefix else batch["trained"]
        masks = is_scored.split(batch.lengths.tolist())
        states = [path[mask.nonzero()[:, 0] - shift - start] for path, mask in zip(paths, masks, strict=False)]
        all_states = torch.cat([torch.zeros(0, dtype=torch.int64), *states])
        places = (all_states % ranks == rank).nonzero()[:, 0]
        targets = is_scored.nonzero()[places, 0]
        return Row(
            batch=batch,
            needs=needs,
            tokens=upload(tokens, self.device),
            positions=positions,
            mixer=mixer,
            states=upload(all_states[places] // ranks, self.device),
            targets=upload(batch["tokens"][targets], self.device),
            places=upload(places, self.device),
            paths=paths,
            span=span,
            prefix=past if span.is_prefix else None,
            routing=self._routing(batch, paths, start, tokens.numel()),
            kept=self._kept(batch, targets),
        )

    def samples_per_token(self, row: Row) -> Tensor:
        """Return for each of this rank's tokens in a row how many samples it is computed for. Padding is for none."""
        ranks = collectives.size(self.context)
        counts = torch.zeros(row.tokens.numel() * ranks, dtype=torch.int64)
        if len(row.batch):
            for path, tokens in zip(row.paths, _inputs(row.batch, row.needs, row.span), strict=False):
                counts[path[: len(tokens) - row.span.start]] += row.span.stands_for
        return upload(counts[collectives.rank(self.context) :: ranks], self.device)

    def _routing(self, batch: Batch, paths: Sequence[Tensor], start: int, own_tokens: int) -> RouteReplay | None:
        """Lay the samples' routes out like this rank's tokens. Padding has none."""
        if ROUTES not in batch.columns:
            return None
        ranks = collectives.size(self.context)
        routes = batch[ROUTES].new_zeros(own_tokens * ranks, *batch[ROUTES].shape[1:])
        for path, own in zip(paths, batch.split(ROUTES), strict=False):
            routes[path[: len(own) - start]] = own[start : start + len(path)]
        return RouteReplay(upload(routes[collectives.rank(self.context) :: ranks], self.device), self.tensor_rank)

    def _kept(self, batch: Batch, targets: Tensor) -> KeptTokens | None:
        """`targets` has the indices in the batch's columns of the tokens that this rank scores."""
        tokens = batch.kept_tokens_of(targets)
        if tokens is None:
            return None
        counts = batch[NUM_KEPT][targets].long()
        rows = torch.repeat_interleave(counts)
        return KeptTokens(*(upload(each, self.device) for each in (rows, tokens, counts > 0)))

    def _mixer(self, tree: PrefixTree, past: KeptPrefix) -> TokenMixer:
        if self.context and self.context.size() > 1:
            return ContextParallelMixer(tree, self.device, past, self.context, ring=self.ring)
        return TreeMixer(tree, self.device, past)


def _shift(needs: frozenset[str]) -> int:
    """Return the shift by one: token t is scored from the state at t - 1, so a sequence's last token is never run.

    A reward model's scores are the exception, because they are read at the token itself.
    """
    return 0 if "scores" in needs else 1


def _inputs(batch: Batch, needs: frozenset[str], span: Span) -> list[Tensor]:
    """Return each sample's tokens from its beginning to the last that a row runs."""
    return [tokens[: span.stop or max(1, len(tokens) - _shift(needs))] for tokens in batch.split("tokens")]


def uses_ring_attention(layout: Layout, recipe: Recipe) -> bool:
    """Return whether context parallelism uses ring attention. By default it does where the heads do not divide."""
    sizes = layout.sizes
    method = layout.context_parallel_method
    if sizes.context == 1:
        return False
    if method == "auto":
        return recipe.config().get_text_config().num_attention_heads % (sizes.tensor * sizes.context) != 0
    return method == "ring"

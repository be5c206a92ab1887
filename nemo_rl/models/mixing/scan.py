"""A gated linear recurrence over a prefix tree, from plain matrix products.

The tree is cut into chunks. Within a chunk the recurrence is a masked attention (Dao and Gu 2024; Yang et al. 2025 for
the delta rule), which is computed for all chunks at once. Only the states pass from chunk to chunk, a level of the
tree at a time, and so a branch starts from the state of its parent. All arithmetic is in fp32.
"""

import torch
from torch import Tensor

from nemo_rl.models.mixing.interface import Recurrence
from nemo_rl.models.mixing.prefix_tree import PrefixTree, Segment
from nemo_rl.upload import upload

# Longer chunks take more arithmetic and padding, and shorter ones more kernel launches.
_CHUNK_TOKENS = {"cpu": 32, "cuda": 64}


class TreeLevels:
    """A tree's segments in the order in which a scan runs them, and the way that states pass between them."""

    def __init__(self, tree: PrefixTree, longest: int | None, device: torch.device) -> None:
        self.segments = tree.levels(longest)
        self._parents = [_parent_indices(self.segments, level, device) for level in range(len(self.segments))]
        self._roots = upload(torch.tensor(tree.roots()), device)
        ending_at = {
            segment.stop - 1: (level, index)
            for level, segments in enumerate(self.segments)
            for index, segment in enumerate(segments)
        }
        self._last_segments = [ending_at[int(path[-1])] for path in tree.paths]

    def initial_states(self, states: list[Tensor], earlier: Tensor | None) -> Tensor | None:
        """Return the states that the next level starts from, given the final states of each level so far.

        `earlier` has each sequence's state after its known tokens.
        """
        if not states:
            return None if earlier is None else earlier.index_select(0, self._roots)
        parents = self._parents[len(states)]
        return states[-1] if parents is None else states[-1].index_select(0, parents)

    def of_sequences(self, states: list[Tensor]) -> Tensor:
        """Return the state at the end of each sequence, given the final states of each level."""
        return torch.stack([states[level][index] for level, index in self._last_segments])


def _parent_indices(levels: list[list[Segment]], level: int, device: torch.device) -> Tensor | None:
    """Return the index of each segment's parent, or None where a level simply continues the one before it."""
    parents = [segment.parent for segment in levels[level]]
    if level == 0 or parents == list(range(len(levels[level - 1]))):
        return None
    return upload(torch.tensor(parents), device)


class ChunkedScan:
    """Runs recurrences over one tree."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._size = _CHUNK_TOKENS[device.type]
        self.levels = TreeLevels(tree, self._size, device)
        starts, stops, _ = torch.tensor([segment for level in self.levels.segments for segment in level]).T
        tokens = starts[:, None] + torch.arange(self._size)
        is_real = tokens < stops[:, None]
        self._tokens = upload(torch.where(is_real, tokens, starts[:, None]).flatten(), device)  # of each chunk's cells
        self._is_real = upload(is_real[:, None, None], device)
        self._cells = upload(is_real.flatten().nonzero()[:, 0][tokens[is_real].argsort()], device)  # of each token
        self._chunks_per_level = [len(level) for level in self.levels.segments]
        self._identity = torch.eye(self._size, device=device)
        self._is_later = torch.ones_like(self._identity, dtype=torch.bool).triu(1)

    def __call__(self, recurrence: Recurrence, earlier: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs, and each level's final states as [segments, heads, key size, value size]."""
        key_heads = recurrence.key.shape[1]
        query, key, value, log_decay, strength = (self._in_chunks(each, key_heads) for each in recurrence.tensors)
        # A chunk's padding neither decays the state nor writes to it.
        strength = strength * self._is_real
        log_decays = (log_decay * self._is_real).cumsum(-1)

        # `decays[..., i, j]` is what is left at token i of what token j wrote.
        decays = (log_decays[..., None] - log_decays[..., None, :]).masked_fill(self._is_later, -torch.inf).exp()
        from_start = log_decays.exp()[..., None]
        to_end = decays[..., -1, :, None]
        attention = (query @ key.mT) * decays
        # `writes` turns a chunk's values into its updates. Under the delta rule, each depends on those before it.
        writes = strength[..., None]
        if recurrence.delta_rule:
            system = (key @ key.mT) * decays * writes
            inverse = torch.linalg.solve_triangular(system, self._identity, upper=False, unitriangular=True)
            writes = inverse * strength[..., None, :]

        outputs = []
        states: list[Tensor] = []
        by_level = (
            each.split(self._chunks_per_level) for each in (query, key, value, writes, attention, from_start, to_end)
        )
        for query, key, value, writes, attention, from_start, to_end in zip(*by_level, strict=True):
            state = self.levels.initial_states(states, earlier)
            if state is not None:
                state = state.unflatten(1, (key_heads, -1))
            if state is not None and recurrence.delta_rule:
                value = torch.addcmul(value, from_start, key @ state, value=-1)
            updates = writes @ value if recurrence.delta_rule else writes * value
            output = attention @ updates
            final_state = key.mT @ (to_end * updates)
            if state is not None:
                output = torch.addcmul(output, from_start, query @ state)
                final_state = torch.addcmul(final_state, from_start[..., -1:, :], state)
            outputs.append(output.flatten(1, 2).transpose(1, 2))
            states.append(final_state.flatten(1, 2))
        return torch.cat(outputs).flatten(0, 1).index_select(0, self._cells).to(recurrence.value.dtype), states

    def _in_chunks(self, tensor: Tensor, key_heads: int) -> Tensor:
        """Turn [tokens, heads, ...] into [chunks, key heads, heads per key head, tokens of a chunk, ...] in fp32."""
        chunks = tensor.index_select(0, self._tokens).unflatten(0, (-1, self._size)).transpose(1, 2)
        return chunks.float().contiguous().unflatten(1, (key_heads, -1))


def recurrent_step(recurrence: Recurrence, states: Tensor) -> Tensor:
    """Advance states of [rows, heads, key size, value size] by one token for each row, in place. Return the outputs."""
    query, key, value, log_decay, strength = (each.float() for each in recurrence.tensors)
    probes = torch.stack([query, key], dim=2).repeat_interleave(value.shape[1] // key.shape[1], dim=1)
    query, key = probes.unbind(2)
    decay = log_decay.exp()[..., None, None]
    # The states are far larger than all else, so one pass over them serves both the query and the key.
    old_output, prediction = (decay * (probes @ states)).unbind(2)
    if recurrence.delta_rule:
        value = value - prediction
    update = strength[..., None] * value
    states.mul_(decay).addcmul_(key[..., None], update[..., None, :])
    overlap = (query * key).sum(-1, keepdim=True)
    return torch.addcmul(old_output, overlap, update).to(recurrence.value.dtype)

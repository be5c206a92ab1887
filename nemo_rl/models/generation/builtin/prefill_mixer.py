"""The token mixing of a prefill, which also keeps what decoding will need."""

import torch
from torch import Tensor

from nemo_rl.models.generation.builtin.caches import Extent, KeyValueCache, StateName
from nemo_rl.models.mixing.interface import AttentionRule, Recurrence
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.mixing.tree import TreeMixer


class PrefillMixer(TreeMixer):
    """Mixes a tree of prompts. It writes each one's keys and values to its slot of `cache`, and keeps its states.

    Attributes:
        states: For each prompt, the states that the recurrent layers have after its last token.
    """

    def __init__(
        self, tree: PrefixTree, device: torch.device, cache: KeyValueCache, extent: Extent, slots: list[int]
    ) -> None:
        super().__init__(tree, device)
        self._cache = cache
        self._extent = extent
        lengths = torch.tensor([len(path) for path in tree.paths])
        # These have an entry for each token of each prompt.
        self._sources = torch.cat(tree.paths).to(device)
        self._slots = torch.tensor(slots).repeat_interleave(lengths).to(device)
        self.states: list[dict[StateName, Tensor]] = [{} for _ in slots]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        sources = self._sources
        positions = self.positions[sources]
        self._cache.write(layer, self._extent, self._slots, positions, key[:, :, sources], value[:, :, sources])
        return super().attend(layer, query, key, value, rule)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._keep((layer, "convolution"), self._convolution(weight).last_inputs(inputs))
        return super().convolve(layer, inputs, weight, bias)

    def scan(self, layer: int, recurrence: Recurrence) -> Tensor:
        scanner = self._scanner(recurrence)
        outputs, states = scanner(recurrence)
        self._keep((layer, "recurrence"), scanner.levels.of_sequences(states))
        return outputs

    def _keep(self, name: StateName, states: Tensor) -> None:
        for own, state in zip(self.states, states, strict=True):
            own[name] = state.clone()  # so that a prompt's memory is freed with its last row

"""A gated linear recurrence over a prefix tree, with the Triton kernels of flash-linear-attention.

Its `simple_gla` is Mamba 2's recurrence. The package `mamba-ssm` has a kernel for that too, but must be compiled.
"""

import warnings
from functools import cache
from importlib.util import find_spec
from itertools import accumulate

import torch
from torch import Tensor

from nemo_rl.models.mixing.interface import Recurrence
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.mixing.scan import TreeLevels
from nemo_rl.upload import upload

# transformers imports the package wherever it is installed, also in processes that have no GPU and no use for it.
warnings.filterwarnings("ignore", "Triton is not supported on current platform", module=r"fla\.")


def has_fused_scan(recurrence: Recurrence) -> bool:
    """Return whether the kernels can run this recurrence. In fp32 they would round their products to TF32."""
    return recurrence.value.is_cuda and recurrence.value.dtype != torch.float32 and _is_installed()


@cache
def _is_installed() -> bool:
    return find_spec("fla") is not None


class FusedScan:
    """Runs recurrences over one tree, with one call of a variable-length kernel for each level of the tree."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.levels = TreeLevels(tree, None, device)
        tokens = torch.cat([torch.arange(start, stop) for level in self.levels.segments for start, stop, _ in level])
        self._tokens = upload(tokens, device)  # in the order of the levels
        self._places = upload(tokens.argsort(), device)
        lengths = [[stop - start for start, stop, _ in level] for level in self.levels.segments]
        self._tokens_per_level = [sum(each) for each in lengths]
        host_starts = [torch.tensor([0, *accumulate(each)]) for each in lengths]
        self._starts = [{"cu_seqlens": upload(each, device), "cu_seqlens_cpu": each} for each in host_starts]

    def __call__(self, recurrence: Recurrence, earlier: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs, and each level's final states as [segments, heads, key size, value size]."""
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.simple_gla import chunk_simple_gla

        query, key, value, log_decay, strength = recurrence.tensors
        heads_per_key = value.shape[1] // key.shape[1]
        inputs = {
            "q": query.to(value.dtype).repeat_interleave(heads_per_key, dim=1),
            "k": key.to(value.dtype).repeat_interleave(heads_per_key, dim=1),
            "g": log_decay.float(),
        }
        if recurrence.delta_rule:
            kernel = chunk_gated_delta_rule
            inputs |= {"v": value, "beta": strength.to(value.dtype)}
        else:
            kernel = chunk_simple_gla
            inputs |= {"v": (value * strength[..., None]).to(value.dtype)}

        by_level = {
            name: tensor.index_select(0, self._tokens)[None].split(self._tokens_per_level, dim=1)
            for name, tensor in inputs.items()
        }
        outputs = []
        states: list[Tensor] = []
        for level, starts in enumerate(self._starts):
            output, final_states = kernel(
                **{name: pieces[level] for name, pieces in by_level.items()},
                **starts,
                scale=1.0,
                initial_state=self.levels.initial_states(states, earlier),
                output_final_state=True,
            )
            outputs.append(output[0])
            states.append(final_states)
        return torch.cat(outputs).index_select(0, self._places), states

"""The bytes that one trained value takes, by optimizer, precision and layout."""

from typing import NamedTuple

import torch

from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.update_rules.choice import moment_dtype, splits_masters

_QUANTIZED_MOMENT = 1 + 4 / 256  # a code, and an fp32 scale for each block


class TrainedBytes(NamedTuple):
    """Bytes for each value of a rank's shard."""

    weights: float
    optimizer: float


def trained_bytes(spec: ModelSpec, dtype: torch.dtype, *, in_matrices: float, has_peers: bool) -> TrainedBytes:
    """Return the mean bytes of a trained value in a rank's shard.

    Args:
        spec: A trained model.
        dtype: What it computes in.
        in_matrices: The share of the values that are in hidden matrices. The others take plain AdamW.
        has_peers: Whether other ranks hold the same part of the model, and so share out its values.
    """
    assert spec.optimizer
    is_adapter = bool(spec.recipe.lora.rank)
    moment = moment_dtype(dtype, is_adapter=is_adapter).itemsize
    of_a_matrix = {"adamw": 2 * moment, "adamw_8bit": 2 * _QUANTIZED_MOMENT, "muon": moment}[spec.optimizer.name]
    moments = in_matrices * of_a_matrix + (1 - in_matrices) * 2 * moment

    if spec.layout.backend == "megatron":  # it does not shard the weights, and in half precision has masters besides
        return TrainedBytes(0, moments if dtype == torch.float32 else moments + 4)
    uses_fsdp = has_peers or getattr(spec.layout, "cpu_offload", False)
    if uses_fsdp or dtype == torch.float32:
        return TrainedBytes(4, moments)
    if splits_masters(spec, dtype):  # the remainders are offloaded with the optimizer
        return TrainedBytes(2, moments + 2)
    return TrainedBytes(4 + 2, moments)

"""Converting between the tensors in a model's files and its weights in memory, mostly those of experts.

transformers describes each conversion as a list of steps. Those that only put tensors side by side or transpose them
are done lazily here, so that a worker reads only its own part.
"""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import Transpose, WeightConverter, revert_weight_conversion

from nemo_rl.checkpoint.shards import Box, LazyTensor, box_at
from nemo_rl.models.families import family_of

# No stacking, stacking the experts, and stacking them and then joining each gate projection to its up projection.
_STACKING = ([], [("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def can_be_lazy(converter: WeightConverter) -> bool:
    """Return whether `converted` can do this conversion."""
    stacking, _ = _steps_of(converter)
    return stacking in _STACKING and len(converter.target_patterns) == 1


def converted(converter: WeightConverter, projections: list[list[LazyTensor]], shape: tuple[int, ...]) -> LazyTensor:
    """Return the weight that some stored tensors make up. `shape` is the shape that the model expects.

    `projections` has the tensors that match each of the converter's patterns, such as the experts' gate projections
    and then their up projections.
    """
    stacking, transpose = _steps_of(converter)
    tensor = _stacked(projections) if stacking else projections[0][0]
    if not transpose or (transpose.check_dims and tensor.shape == shape):
        return tensor
    return _transposed(tensor, transpose.dim0, transpose.dim1)


def as_published(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return some of a model's weights with the names and the layout that they have in its family's published files."""
    family = family_of(model.config)
    published = {}
    for name, tensor in revert_weight_conversion(model, weights).items():
        # transformers reads both layouts and writes that of its memory, whereas vLLM reads only the published one.
        if family.stores_experts_transposed and ".experts." in name and tensor.shape == weights[name].shape:
            is_square = tensor.shape[1] == tensor.shape[2]  # then transformers does not transpose it when it reads
            tensor = tensor if is_square else tensor.transpose(1, 2)
        for written, prefix in family.published_prefixes.items():
            if name.startswith(written) and not name.startswith(prefix):
                name = prefix + name.removeprefix(written)
        published[name] = tensor
    return published


def _steps_of(converter: WeightConverter) -> tuple[list[tuple[str, int | None]], Transpose | None]:
    """Return the name and the dimension of each step but a final transposition, and that transposition."""
    steps = list(converter.operations)
    transpose = steps.pop() if isinstance(steps[-1], Transpose) else None
    return [(type(step).__name__, getattr(step, "dim", None)) for step in steps], transpose


def _stacked(projections: list[list[LazyTensor]]) -> LazyTensor:
    """Join the experts' matrices into one tensor of shape [experts, projections * rows, columns]."""
    num_experts = len(projections[0])
    rows, *rest = projections[0][0].shape
    pieces = []
    for position, experts in enumerate(projections):
        for expert, tensor in enumerate(experts):
            offsets = [expert, position * rows] + [0] * len(rest)
            pieces.append((box_at(offsets, [1, rows, *rest]), tensor))
    return LazyTensor.joined([num_experts, len(projections) * rows, *rest], pieces)


def _transposed(tensor: LazyTensor, first: int, second: int) -> LazyTensor:
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]

    def read(box: Box) -> Tensor:
        return tensor.read(tuple(box[dim] for dim in order)).transpose(first, second)

    return LazyTensor(tuple(tensor.shape[dim] for dim in order), read)

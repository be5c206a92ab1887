"""The two comparisons that a rehearsal makes, with their tolerances. Both sides are always in fp32."""

import math
from collections.abc import Mapping

from torch import Tensor

from nemo_rl.models.unused_tensors import some_of
from nemo_rl.runtime.rehearsal.checklist import Mismatch

OUTPUT_TOLERANCE = 1e-4
_TENSOR_TOLERANCE = 1e-3  # relative to each tensor's norm
_ROUNDING = 1e-6  # relative to the norm of all tensors, for one that would be 0 but for rounding


def compare_outputs(actual: Tensor, expected: Tensor, difference: str, temperature: float = 1.0) -> float:
    """Return the largest difference of two outputs, or raise a `Mismatch` that begins with the words `difference`."""
    error = float((actual - expected).abs().max())
    tolerance = OUTPUT_TOLERANCE / min(temperature, 1.0)  # dividing the logits enlarges their rounding errors too
    if not error <= tolerance:  # written this way so that NaN fails too
        raise Mismatch(f"{difference} by up to {error:.2g}, where rounding explains {tolerance:.0e}")
    return error


def compare_tensors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], difference: str) -> float:
    """Return the relative error of all tensors together, or raise a `Mismatch` that names those that are off."""
    norms = {name: float(expected[name].norm()) for name in actual}
    errors = {name: float((actual[name] - expected[name]).norm()) for name in actual}
    total = math.hypot(*norms.values())
    allowed = {name: _TENSOR_TOLERANCE * norm + _ROUNDING * total for name, norm in norms.items()}
    wrong = [name for name in actual if not errors[name] <= allowed[name]]
    if not wrong:
        return math.hypot(*errors.values()) / total if total else 0.0

    def relative_error(name: str) -> float:
        return errors[name] / norms[name] if norms[name] else math.inf

    worst = max(wrong, key=relative_error)
    others = [name for name in wrong if name != worst]
    message = f"{difference} in {len(wrong)} of {len(actual)} tensors: by {relative_error(worst):.1%} in {worst}"
    raise Mismatch(f"{message}, and less in {some_of(others)}" if others else message)

"""A plugin under which Liger's kernels run in Triton's interpreter, which lacks CUDA's `rsqrt` and float arguments."""

import numpy as np
import triton.language as tl
from liger_kernel.ops import rms_norm
from triton.runtime import interpreter


def _as_argument(value, original=interpreter._implicit_cvt):
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return original(value)


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 takes a loop's bound with `int` from an array of one value, which NumPy 2.5 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


interpreter._patch_lang_tensor = _patch_tensor
interpreter._implicit_cvt = _as_argument
rms_norm.rsqrt = lambda value: tl.math.rsqrt(value)

"""A plugin under which Liger's kernels run in Triton's interpreter, which lacks CUDA's `rsqrt` and float arguments."""

import numpy as np
import triton.language as tl
from liger_kernel.ops import rms_norm
from triton.runtime import interpreter


def _as_argument(value, original=interpreter._implicit_cvt):
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return original(value)


interpreter._implicit_cvt = _as_argument
rms_norm.rsqrt = lambda value: tl.math.rsqrt(value)

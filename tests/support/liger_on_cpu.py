"""A plugin under which Liger's kernels run in Triton's interpreter, which lacks CUDA's own `rsqrt`."""

import triton.language as tl
from liger_kernel.ops import rms_norm

rms_norm.rsqrt = lambda value: tl.math.rsqrt(value)

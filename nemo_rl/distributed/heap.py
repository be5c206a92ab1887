"""On a CPU, tensors come from malloc, which has no cache like CUDA's allocator."""

import ctypes
import platform

LARGEST_KEPT = 32 << 20  # the most that glibc allows. Larger blocks are mapped each time
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Or else each micro-batch gives its pages back to the kernel, and the next one faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

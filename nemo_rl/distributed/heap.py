"""Making malloc keep freed memory. CPU tensors come from malloc, which has no cache like CUDA's allocator."""

import ctypes
import platform

LARGEST_KEPT = 32 << 20  # the most that glibc allows; larger blocks are mapped anew each time
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Stop glibc from returning freed pages to the kernel, which the next micro-batch would have to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

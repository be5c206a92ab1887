"""The memory and peak speed of common GPUs, from their makers' data sheets."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    gib: float  # the memory that CUDA makes available
    tflops: float  # dense bf16, or fp16 on those that lack it
    has_bf16: bool = True


GPUS = {
    "B200": Gpu(178, 2250),
    "H200": Gpu(139, 989),
    "H200-NVL": Gpu(139, 835),
    "H100": Gpu(79, 989),
    "H100-NVL": Gpu(93, 835),
    "H100-PCIe": Gpu(79, 756),
    "A100": Gpu(79, 312),
    "A100-40GB": Gpu(39, 312),
    "L40S": Gpu(44, 362),
    "L4": Gpu(22, 121),
    "A10": Gpu(22, 125),
    "RTX-4090": Gpu(23, 165),
    "RTX-3090": Gpu(23, 71),
    "T4": Gpu(14.5, 65, has_bf16=False),
}


def identify(name: str) -> Gpu | None:
    """Look up a name such as `NVIDIA A100-SXM4-40GB`. The longest key whose words all occur in the name wins."""
    words = set(re.findall(r"\w+", name.upper()))
    matches = [key for key in GPUS if set(key.upper().split("-")) <= words]
    return GPUS[max(matches, key=len)] if matches else None

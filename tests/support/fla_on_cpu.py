"""Lets the kernels of flash-linear-attention run in Triton's interpreter."""

import importlib
import sys

from triton.runtime.autotuner import Autotuner


class Counter(int):
    """A loop's counter is a tensor in a compiled kernel, and a plain integer in the interpreter."""

    def to(self, dtype):
        return int(self)


# The interpreter cannot time a kernel's configurations, so the first one is taken.
Autotuner.prune_configs = lambda tuner, kwargs: tuner.configs[:1]
Autotuner._bench = lambda tuner, *args, **kwargs: [0.0]

for kernel in ("gated_delta_rule", "simple_gla"):
    importlib.import_module(f"fla.ops.{kernel}")
for name, module in sys.modules.items():
    if name.startswith("fla.ops."):
        module.range = lambda *bounds: map(Counter, range(*bounds))

"""Stands in for SGLang's compiled kernels, so that the rest of the real SGLang runs on a CPU.

Its server, scheduler, prefix cache, models, weight loaders and sampler then take their own plain PyTorch paths.
"""

import os
import sys
import types
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

import torch

os.environ["SGLANG_NCCL_SO_PATH"] = os.devnull  # finding the one that torch brings, it would use it on a CPU
# Importing its hundreds of other models takes a third of a start.
_MODELS = {path.stem for path in Path(find_spec("sglang").origin).parent.glob("srt/models/*.py")}
_TESTED = {
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gpt2",
    "gemma3_causal",
    "ministral3",
    "gemma4_causal",
    "mllama4",
    "gpt_oss",
    "qwen3_5_text",
}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(_MODELS - _TESTED)


def __getattr__(name):
    """SGLang imports many kernels that it never calls on a CPU."""
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"the kernel {name} has no stand-in")

    return missing


class _Submodules:
    def find_spec(self, name, *_):
        # SGLang has a fallback of its own for `scalar_type`.
        if name.startswith(f"{__name__}.") and "scalar_type" not in name:
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = __getattr__


class _ExpertsOfOtherRanks:
    """They have the id -1, which its GPU kernels skip and its plain path cannot take."""

    def find_spec(self, name, path, *_):
        if name != "sglang.srt.layers.moe.fused_moe_native":
            return None
        spec = PathFinder.find_spec(name, path)
        self.execute, spec.loader.exec_module = spec.loader.exec_module, self.exec_module
        return spec

    def exec_module(self, module):
        self.execute(module)
        plain = module.moe_forward_native

        def skipping(layer, hidden, routing, config):
            weights, ids, logits = routing
            choices = zip((weights * (ids >= 0)).split(1, dim=1), ids.clamp(min=0).split(1, dim=1), strict=True)
            return sum(plain(layer, hidden, (*choice, logits), config) for choice in choices)

        module.moe_forward_native = skipping


def _unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


# Its LoRA code pins memory for copies to a GPU, which torch refuses without one.
torch.Tensor.pin_memory = lambda tensor: tensor
torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
sys.meta_path[:0] = [_Submodules(), _ExpertsOfOtherRanks()]


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def _hash(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """32 random bits that the seed, the position and the column decide."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    generators = (torch.Generator().manual_seed(hash(key) % 2**63) for key in keys)
    return torch.stack([torch.randint(2**32, columns.shape, generator=generator) for generator in generators])

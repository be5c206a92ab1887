"""What vLLM's and SGLang's own LoRA support have in common: which adapters it accepts, and in what form."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.adapted_linear import matrix_of
from nemo_rl.models.families import family_of
from nemo_rl.models.generation.interface import EngineSpec, Factors
from nemo_rl.models.huggingface import blank_model, has_towers
from nemo_rl.models.precision import compute_dtype

_RANKS = (16, 32, 64, 128, 256, 512)  # the ranks that their kernels support
_LAYER = re.compile(r"model\.layers\.\d+\.(self_attn|mlp)\.(?P<kind>\w+)")


class NativeLora:
    """The policy's adapter as these engines need it: with a single rank, and on every layer of each adapted kind."""

    def __init__(self, spec: EngineSpec, modules: list[str], rank: int) -> None:
        self.modules = modules  # by the engine's names
        self.rank = rank
        config = spec.recipe.config()
        self._kinds = [kind for module in modules for kind in family_of(config).fused_lora[module]]
        model = blank_model(config, torch.float32, "meta")
        self._shapes = {
            name: matrix_of(layer).shape for name, layer in model.named_modules() if _kind_of(name) in self._kinds
        }

    @classmethod
    def of(cls, spec: EngineSpec, device: torch.device) -> "NativeLora | None":
        """Return None if the policy has no adapter, or one that the engine's LoRA cannot apply.

        The experts' part of an adapter does not count, because it is merged into their weights.
        """
        ranks = {layer: rank for layer, rank in spec.adapter_ranks.items() if layer not in spec.adapted_experts}
        if not ranks:
            return None
        if has_towers(spec.recipe.config()):
            return None  # the engine's layers may have other names than the trainer's
        if device.type == "cuda" and compute_dtype(spec.precision, device) == torch.float32:
            return None  # the kernels take 16 bits, and in 32 a merge loses nothing
        fused = family_of(spec.recipe.config()).fused_lora
        kinds = {_kind_of(layer) for layer in ranks}
        rank = next((rank for rank in _RANKS if rank >= max(ranks.values())), None)
        if rank is None or not kinds <= {kind for parts in fused.values() for kind in parts}:
            return None
        return cls(spec, [module for module, parts in fused.items() if kinds.intersection(parts)], rank)

    @property
    def peft_config(self) -> dict[str, object]:
        """The adapter's config in peft's form.

        Alpha equals the rank, because the factors already include the scaling.
        """
        return {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.rank, "target_modules": self._kinds}

    def peft_tensors(self, adapter: dict[str, Factors], dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the adapter as peft's file would hold it, on the CPU, with zeros for what it lacks."""
        tensors = {}
        for layer, (outputs, inputs) in self._shapes.items():
            a, b = adapter.get(layer) or Factors(torch.zeros(0, inputs), torch.zeros(outputs, 0))
            padding = self.rank - len(a)
            tensors[f"base_model.model.{layer}.lora_A.weight"] = F.pad(a, (0, 0, 0, padding)).to("cpu", dtype)
            tensors[f"base_model.model.{layer}.lora_B.weight"] = F.pad(b, (0, padding)).to("cpu", dtype)
        return tensors


def _kind_of(layer: str) -> str | None:
    match = _LAYER.fullmatch(layer)
    return match["kind"] if match else None

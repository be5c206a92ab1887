"""Loading the policy's adapter into vLLM's own LoRA layers."""

from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.request import LoRARequest, _TensorLoRARequest

from nemo_rl.errors import RunError

_NAME = {"lora_name": "policy", "lora_int_id": 1, "lora_path": "in memory"}

REQUEST = LoRARequest(**_NAME)  # sent with every prompt


def replace_adapter(worker: Any, tensors: dict[str, Tensor], peft_config: dict[str, Any]) -> None:
    """Replace the adapter. This runs on vLLM's worker, because only that accepts an adapter as tensors."""
    manager = worker.get_model().lora_manager
    wrapped = {part.rpartition(".")[2] for name in manager.modules for part in manager.packed_modules.get(name, [name])}
    ignored = set(peft_config["target_modules"]) - wrapped
    if ignored:  # vLLM would silently sample without them
        raise RunError(f"vLLM does not support LoRA on these layers of this model: {', '.join(sorted(ignored))}")
    worker.add_lora(_TensorLoRARequest(**_NAME, load_inplace=True, _lora_tensors=tensors, _peft_config=peft_config))


def round_once() -> None:
    """Have vLLM's layers add the adapter's output as the trainer's do: see `models/adapted_linear.py`."""
    BaseLinearLayerWithLoRA._apply_sync = _apply


def _apply(self: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = self.base_layer.weight
    rows = x.flatten(0, -2)
    change = self._apply_lora_to_output(rows, rows.new_zeros(len(rows), len(weight)))
    output = torch.addmm(change, rows, weight.T).unflatten(0, x.shape[:-1])
    return output if bias is None else output + bias

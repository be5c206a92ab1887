"""Putting a model on its device: fp32 master weights to update, and weights in the compute type to run."""

from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from nemo_rl.distributed.slot import Slot
from nemo_rl.models.huggingface import decoder_layers, named_weights
from nemo_rl.models.policy.dtensor.scorer import Scorer


class Masters:
    """`tensors` are what an optimizer updates and a checkpoint holds, by their names in transformers."""

    def __init__(self, scorer: Scorer, dtype: torch.dtype, slot: Slot) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []
        for parameter in scorer.parameters():
            if not parameter.requires_grad:  # nothing updates it, so it needs no master
                parameter.data = parameter.data.to(dtype)
        if slot.world_size > 1:
            _shard(scorer, dtype, slot)
        else:
            scorer.to(slot.device)
        self.tensors = named_weights(scorer.model)
        if slot.world_size == 1 and dtype != torch.float32:
            self._cast_once(dtype)

    @torch.no_grad()
    def refresh(self) -> None:
        """Carry a change of the masters into the weights that run."""
        for copy, master in self._copies:
            copy.copy_(master)

    def _cast_once(self, dtype: torch.dtype) -> None:
        """What FSDP does at each gather, done once per update: run in `dtype`, and sum gradients in fp32."""
        for name, copy in self.tensors.items():
            if copy.requires_grad:
                self.tensors[name] = master = copy.detach().requires_grad_()
                copy.data = copy.data.to(dtype)
                copy.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                self._copies.append((copy, master))


def _move_gradient(master: Tensor, copy: Tensor) -> None:
    gradient, copy.grad = copy.grad, None
    if gradient is not None:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)


def _shard(scorer: Scorer, dtype: torch.dtype, slot: Slot) -> None:
    mesh = init_device_mesh(slot.device.type, (slot.world_size,))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*reversed(decoder_layers(scorer.model)), scorer]:
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        assert isinstance(module, FSDPModule)
        # The loss's weights already hold the normaliser, so the ranks' gradients are summed.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)

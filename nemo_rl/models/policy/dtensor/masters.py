"""Giving a stage its memory: fp32 master weights to update, and weights in the compute type to run."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.models.huggingface import decoder_layers, named_weights
from nemo_rl.models.policy.dtensor.stage import Stage

_PIECE = 1 << 20


class Masters:
    """`tensors` are what an optimizer updates and a checkpoint holds, by their names in the stage's model."""

    def __init__(
        self,
        stage: Stage,
        shape_of: Callable[[Tensor], list[int]],
        dtype: torch.dtype,
        device: torch.device,
        mesh: DeviceMesh | None,
        layout: DTensorConfig,
    ) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []
        placed: set[Tensor] = set()
        for module in [*reversed(decoder_layers(stage.model)), stage]:  # so that only one is ever whole
            for parameter in (p for p in module.parameters() if p not in placed):
                kind = torch.float32 if parameter.requires_grad else dtype  # a frozen one needs no master
                empty = torch.empty(shape_of(parameter), dtype=kind, device=device)
                torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
            if mesh:
                _shard(module, dtype, mesh, layout)
            placed.update(module.parameters())
        if not mesh:
            stage.to(device)  # the buffers
        self.tensors = named_weights(stage.model)
        if not mesh and dtype != torch.float32:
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
    if gradient is None:
        return
    if master.grad is None:
        master.grad = gradient.float()
        return
    pieces = 1 + gradient.numel() // _PIECE if gradient.is_cpu else 1  # a CPU first makes an fp32 copy of what it adds
    for total, piece in zip(*(torch.atleast_1d(each).chunk(pieces) for each in (master.grad, gradient)), strict=True):
        total += piece


def _shard(module: nn.Module, dtype: torch.dtype, mesh: DeviceMesh, layout: DTensorConfig) -> None:
    is_gpu = mesh.device_type == "cuda"
    fully_shard(
        module,
        mesh=mesh,
        mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(pin_memory=is_gpu) if layout.cpu_offload else OffloadPolicy(),
        reshard_after_forward=layout.reshard_after_forward,
    )
    assert isinstance(module, FSDPModule)
    # The loss's weights already hold the normaliser, so the ranks' gradients are summed.
    module.set_gradient_divide_factor(1.0)
    module.set_force_sum_reduction_for_comms(True)

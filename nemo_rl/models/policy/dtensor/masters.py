"""Allocating a stage's weights: fp32 master weights for the optimizer, and copies in the compute dtype."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.models.experts.stacked import output_norms, stacked_experts
from nemo_rl.models.four_bit.layers import allocate_codes
from nemo_rl.models.huggingface import decoder_layers, named_weights
from nemo_rl.models.policy.dtensor.mesh import Mesh
from nemo_rl.models.policy.dtensor.stage import PipelineStage
from nemo_rl.models.policy.split_master import SplitMaster

_PIECE = 1 << 20  # elements that are added at a time on a CPU


class MasterWeights:
    """Allocates a stage's parameters, and shards them with FSDP if there is a mesh.

    `tensors` holds what the optimizer updates and a checkpoint stores, by name in the stage's model. With
    `split_masters` and without FSDP, those are the model's own bf16 parameters, and `splits` has the rest of each.
    """

    def __init__(
        self,
        stage: PipelineStage,
        shape_of: Callable[[Tensor], list[int]],
        dtype: torch.dtype,
        device: torch.device,
        mesh: Mesh,
        layout: DTensorConfig,
        split_masters: bool,
    ) -> None:
        self.splits: dict[Tensor, SplitMaster] = {}
        is_split = split_masters and not mesh.fsdp
        self._copies: list[tuple[Tensor, Tensor]] = []
        placed: set[Tensor] = set()
        # Layers are placed one at a time, so that only one is ever unsharded.
        for module in [*reversed(decoder_layers(stage.model)), stage]:
            for parameter in (p for p in module.parameters() if p not in placed):
                is_master = parameter.requires_grad and not is_split  # a frozen weight needs no master
                storage_dtype = torch.float32 if is_master else dtype
                empty = torch.empty(shape_of(parameter), dtype=storage_dtype, device=device)
                torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
            allocate_codes(module, device)
            if mesh.fsdp and mesh.expert_fsdp and module is not stage:
                for experts in stacked_experts(module).values():
                    for norm in output_norms(experts):  # its gradient must be summed over the expert ranks too
                        _shard(norm, dtype, mesh.fsdp, layout, reshard=layout.reshard_after_forward)
                    _shard(experts, dtype, mesh.expert_fsdp, layout, reshard=bool(layout.reshard_after_forward))
            if mesh.fsdp:
                _shard(module, dtype, mesh.fsdp, layout, reshard=layout.reshard_after_forward)
            placed.update(module.parameters())
        if not mesh.fsdp:
            stage.to(device)  # the buffers
        self.tensors = named_weights(stage.model)
        if is_split:
            self._add_remainders()
        elif not mesh.fsdp and dtype != torch.float32:
            self._cast_once(dtype)

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the master weights into their copies in the compute dtype."""
        for copy, master in self._copies:
            copy.copy_(master)

    def _add_remainders(self) -> None:
        """Set up bf16 without FSDP and without copies: each parameter is half of its master."""
        for weight in self.tensors.values():
            if weight.requires_grad:
                master = SplitMaster(torch.zeros_like(weight, dtype=torch.int16))
                weight.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                self.splits[weight] = master

    def _cast_once(self, dtype: torch.dtype) -> None:
        """Set up mixed precision without FSDP: compute with copies in `dtype`, and accumulate gradients in fp32."""
        for name, copy in self.tensors.items():
            if copy.requires_grad:
                self.tensors[name] = master = copy.detach().requires_grad_()
                copy.data = copy.data.to(dtype)
                copy.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                self._copies.append((copy, master))


def _move_gradient(master: Tensor | SplitMaster, copy: Tensor) -> None:
    """Add the low-precision copy's gradient to its master's, and free it."""
    gradient = copy.grad
    copy.grad = None
    if gradient is None:
        return
    if master.grad is None:
        master.grad = gradient.float()
        return
    # On a CPU, `+=` first makes an fp32 copy of its operand, so add it in pieces.
    pieces = 1 + gradient.numel() // _PIECE if gradient.is_cpu else 1
    for total, piece in zip(*(torch.atleast_1d(each).chunk(pieces) for each in (master.grad, gradient)), strict=True):
        total += piece


def _shard(module: nn.Module, dtype: torch.dtype, mesh: DeviceMesh, layout: DTensorConfig, reshard: bool | int) -> None:
    is_gpu = mesh.device_type == "cuda"
    fully_shard(
        module,
        mesh=mesh,
        mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(pin_memory=is_gpu) if layout.cpu_offload else OffloadPolicy(),
        reshard_after_forward=reshard,
    )
    assert isinstance(module, FSDPModule)
    # The loss's weights already hold the normaliser, so the ranks' gradients are summed.
    module.set_gradient_divide_factor(1.0)
    module.set_force_sum_reduction_for_comms(True)

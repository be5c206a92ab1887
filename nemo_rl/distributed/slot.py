"""A worker's slot (its rank and device), and setting up its process and its process groups."""

import socket
import uuid
from dataclasses import dataclass

import torch
import torch.distributed as dist

from nemo_rl.config.cluster import ResourcesConfig
from nemo_rl.distributed.allocation import keep_freed_memory
from nemo_rl.distributed.cuda_allocator import use_expandable_segments
from nemo_rl.distributed.network import LOOPBACK, loopback_interface, set_collective_interface

Address = str | tuple[str, int]  # a file, or a host and a port


@dataclass(frozen=True)
class Slot:
    """A worker's place in its group."""

    rank: int
    world_size: int
    device: torch.device
    host: str = LOOPBACK
    remote: bool = False  # whether it runs in a process other than the driver's
    replica: int = 0  # which of a role's process groups `rank` and `world_size` refer to
    scratch: str | None = None  # a temporary folder that the workers on its machine share


def apply_resource_limits(resources: ResourcesConfig, device: torch.device) -> None:
    """Limit this process to a worker's share of cores and GPU memory, and make its allocator reuse memory."""
    if device.type == "cpu":
        keep_freed_memory()
    use_expandable_segments(device)
    if resources.cpu_per_worker:
        torch.set_num_threads(max(1, int(resources.cpu_per_worker)))
    if resources.gpu_memory_fraction and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(resources.gpu_memory_fraction, device)


def keep_collectives_on_loopback() -> None:
    set_collective_interface(loopback_interface())


class Rendezvous:
    """Sets up the store through which the members of a process group find each other."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._listener: socket.socket | None = None

    def open(self, on_one_machine: bool) -> Address:
        """On rank 0, return the address to meet at.

        On one machine it is a file, since torch's TCP store queries DNS.
        """
        if on_one_machine:
            return f"{self._slot.scratch}/rendezvous_{uuid.uuid4().hex}"
        # Open the socket ourselves, because that store would listen on every interface.
        self._listener = socket.create_server((self._slot.host, 0), backlog=socket.SOMAXCONN)
        return self._listener.getsockname()

    def store(self, address: Address, rank: int, size: int) -> dist.Store:
        """Return this rank's connection to the store at an address from `open`."""
        if isinstance(address, str):
            return dist.FileStore(address, size)
        descriptor = self._listener.detach() if self._listener else None
        return dist.TCPStore(*address, size, is_master=rank == 0, master_listen_fd=descriptor)

    def join(self, address: Address) -> None:
        """Form torch.distributed's default group."""
        _join(self.store(address, self._slot.rank, self._slot.world_size), self._slot)


def ensure_process_group(slot: Slot) -> None:
    """Create a process group for a single worker, which normally has none, because FSDP and Megatron need one."""
    if not dist.is_initialized():
        if not slot.remote:  # A remote worker already has its interface, which a channel to another node needs.
            keep_collectives_on_loopback()
        _join(dist.HashStore(), slot)


def subgroup_backend() -> str | None:
    """Return the backend for groups that carry only the device's tensors, or None for that of the default group.

    On GPUs the default group has gloo too, for objects and CPU tensors. A group that inherited it would at once open a
    socket between each pair of its ranks, where NCCL connects only once it is used.
    """
    backends = dist.get_backend_config().split(",")
    return next((each for each in backends if each.startswith("cuda:") and each != "cuda:gloo"), None)


def _join(store: dist.Store, slot: Slot) -> None:
    backend = "cpu:gloo,cuda:nccl" if slot.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=slot.rank, world_size=slot.world_size)

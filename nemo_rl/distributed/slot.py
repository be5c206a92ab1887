"""What a worker knows of its place."""

import os
import socket
import uuid
from dataclasses import dataclass

import torch
import torch.distributed as dist

Address = str | tuple[str, int]  # a file, or a host and a port


@dataclass(frozen=True)
class Slot:
    rank: int
    world_size: int
    device: torch.device
    host: str = "127.0.0.1"
    remote: bool = False  # in a process other than the driver's


def usable_cores() -> int:
    """Cores that this process may run on, which under Slurm or taskset are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_collectives_on_loopback() -> None:
    """Ours and an engine's alike would else listen at the address of the machine's name."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)


class Rendezvous:
    """Joins a group's workers into one torch.distributed process group."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._listener: socket.socket | None = None

    def open(self, shared_folder: str | None) -> Address:
        """Called on rank 0. Workers on one machine meet in a file, as torch's TCP store asks DNS about its peers."""
        if shared_folder:
            return f"{shared_folder}/rendezvous_{uuid.uuid4().hex}"
        # Left to itself, that store would listen on every interface.
        self._listener = socket.create_server((self._slot.host, 0), backlog=socket.SOMAXCONN)
        return self._listener.getsockname()

    def join(self, address: Address) -> None:
        slot = self._slot
        store: dist.Store
        if isinstance(address, str):
            store = dist.FileStore(address, slot.world_size)
        else:
            descriptor = self._listener.detach() if self._listener else None
            store = dist.TCPStore(*address, slot.world_size, is_master=slot.rank == 0, master_listen_fd=descriptor)
        _join(store, slot)


def form_group_of_one(slot: Slot) -> None:
    """A lone worker has no process group, unless a library insists on one."""
    if not dist.is_initialized():
        keep_collectives_on_loopback()
        _join(dist.HashStore(), slot)


def _join(store: dist.Store, slot: Slot) -> None:
    backend = "cpu:gloo,cuda:nccl" if slot.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=slot.rank, world_size=slot.world_size)

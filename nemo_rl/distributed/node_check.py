"""Checks before a model loads: every node must be able to use its GPUs, see the run's files and reach the others."""

import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nemo_rl.distributed.faults import WorkerLost
from nemo_rl.distributed.gpu_check import gpu_problem
from nemo_rl.distributed.slot import Address, Rendezvous, Slot
from nemo_rl.distributed.worker_group import WorkerGroup, gather
from nemo_rl.errors import RunError, UserError

CHECKPOINTS = "checkpoint.save_dir"  # the one path that every node writes to

_ALL_REDUCE_SECONDS = 60
_LAG_SECONDS = 5  # how long a network file system's cache may hide a new file


class NodeCheck:
    """The worker that runs the checks on one node."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._rendezvous = Rendezvous(slot)

    def unreadable(self, paths: Mapping[str, Path]) -> list[str]:
        """Return the keys of the paths that this node cannot read."""
        return [key for key, path in paths.items() if not os.access(path, os.R_OK)]

    def shares(self, marker: Path) -> bool:
        """Return whether this node sees a file that the driver has just made, and can write beside it."""
        deadline = time.monotonic() + _LAG_SECONDS
        while time.monotonic() < deadline:
            # Writing first makes NFS look at the folder again.
            with suppress(OSError), tempfile.NamedTemporaryFile(prefix=".", dir=marker.parent):
                if marker in marker.parent.iterdir():
                    return True
            time.sleep(0.5)
        return False

    def gpu_problem(self) -> str | None:
        return gpu_problem() if self._slot.device.type == "cuda" else None

    def has_gpu(self) -> bool:
        return self._slot.device.type == "cuda" and torch.cuda.is_available()

    def listen(self) -> Address:
        return self._rendezvous.open(on_one_machine=False)

    def all_reduce(self, address: Address, on_gpus: bool) -> None:
        """Run a test all-reduce over all nodes, by gloo and, if `on_gpus`, by NCCL too."""
        rank = self._slot.rank
        size = self._slot.world_size
        store = self._rendezvous.store(address, rank, size)
        self._groups = []  # they must outlive this call, because other ranks may not have finished
        devices = ["cpu", "cuda"] if on_gpus else ["cpu"]
        for device in devices:
            backend: Any = dist.ProcessGroupNCCL if device == "cuda" else dist.ProcessGroupGloo
            group = backend(dist.PrefixStore(device, store), rank, size, timeout=timedelta(minutes=30))
            self._groups.append(group)
            ones = torch.ones(1, device=device)
            group.allreduce([ones]).wait()
            if ones.item() != size:
                raise RuntimeError(f"summing 1 over {size} nodes gave {ones.item()}")


def check_nodes(workers: WorkerGroup, names: Sequence[str], paths: Mapping[str, Path]) -> None:
    """Raise a `UserError` that names the nodes that fail a check.

    `workers` has a `NodeCheck` on each node in `names`.
    """
    _check_gpus(workers, names)
    _check_paths(workers, names, {key: path.absolute() for key, path in paths.items()})
    if len(workers) > 1:
        _check_network(workers, names)


def _check_gpus(workers: WorkerGroup, names: Sequence[str]) -> None:
    nodes_with: dict[str, list[str]] = {}
    for name, problem in zip(names, workers.call("gpu_problem"), strict=True):
        if problem:
            nodes_with.setdefault(problem, []).append(name)
    if nodes_with:
        raise UserError("\n".join(f"on {', '.join(nodes)}: {problem}" for problem, nodes in nodes_with.items()))


def _check_paths(workers: WorkerGroup, names: Sequence[str], paths: dict[str, Path]) -> None:
    faults: dict[str, list[str]] = {}
    with ExitStack() as stack:
        folder = paths.pop(CHECKPOINTS, None)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            marker = Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix=".shared_", dir=folder)).name)
            fault = f"{CHECKPOINTS}: {folder} is missing, read-only or another folder than the driver's on"
            unshared = [name for name, ok in zip(names, workers.call("shares", marker), strict=True) if not ok]
            if unshared:
                faults[fault] = unshared
    for name, keys in zip(names, workers.call("unreadable", paths), strict=True):
        for key in keys:
            faults.setdefault(f"{key}: {paths[key]} cannot be read on", []).append(name)
    if faults:
        lines = [f"{fault} {', '.join(nodes)}" for fault, nodes in faults.items()]
        raise UserError("\n".join([*lines, "Use a file system that every node, and its container, has at that path."]))


def _check_network(workers: WorkerGroup, names: Sequence[str]) -> None:
    address = workers.workers[0].call("listen").result()
    on_gpus = all(workers.call("has_gpu"))
    calls = [worker.call("all_reduce", address, on_gpus) for worker in workers.workers]
    done, late = wait(calls, _ALL_REDUCE_SECONDS, return_when="FIRST_EXCEPTION")
    try:
        gather(list(done))
        reason = f"did not finish within {_ALL_REDUCE_SECONDS} s" if late else None
    except WorkerLost:
        raise
    except RunError as error:
        reason = f"failed ({str(error).splitlines()[0]})"
    if reason:
        raise UserError(
            f"an all-reduce over the nodes {', '.join(names)} {reason}. Set cluster.network.interface to a network "
            "that they share and that no firewall blocks."
        )

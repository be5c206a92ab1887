"""What every node must be able to do before a model loads: use its GPUs, see the run's files, reach the others."""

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
_LAG_SECONDS = 5  # of a network file system's caches


class NodeCheck:
    """A worker on each node."""

    def __init__(self, slot: Slot) -> None:
        self._slot, self._rendezvous = slot, Rendezvous(slot)

    def unseen(self, paths: Mapping[str, Path]) -> list[str]:
        return [key for key, path in paths.items() if not os.access(path, os.R_OK)]

    def shares(self, marker: Path) -> bool:
        """Whether it can write beside a file that the driver has just made."""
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
        rank, size = self._slot.rank, self._slot.world_size
        store = self._rendezvous.store(address, rank, size)
        self._groups = []  # which must outlive the call, as the other ranks may not have finished
        for device in ["cpu", "cuda"][: 1 + on_gpus]:
            backend: Any = dist.ProcessGroupNCCL if device == "cuda" else dist.ProcessGroupGloo
            group = backend(dist.PrefixStore(device, store), rank, size, timeout=timedelta(minutes=30))
            self._groups.append(group)
            group.allreduce([ones := torch.ones(1, device=device)]).wait()
            if ones.item() != size:
                raise RuntimeError(f"the ones of {size} nodes add up to {ones.item()}")


def check_nodes(workers: WorkerGroup, names: Sequence[str], paths: Mapping[str, Path]) -> None:
    """`workers` has a `NodeCheck` on each of the nodes that `names` lists."""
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
        if folder := paths.pop(CHECKPOINTS, None):
            folder.mkdir(parents=True, exist_ok=True)
            marker = Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix=".shared_", dir=folder)).name)
            fault = f"{CHECKPOINTS}: {folder} is missing, read-only or another folder than the driver's on"
            if apart := [name for name, ok in zip(names, workers.call("shares", marker), strict=True) if not ok]:
                faults[fault] = apart
    for name, keys in zip(names, workers.call("unseen", paths), strict=True):
        for key in keys:
            faults.setdefault(f"{key}: {paths[key]} cannot be read on", []).append(name)
    if faults:
        lines = [f"{fault} {', '.join(nodes)}" for fault, nodes in faults.items()]
        raise UserError("\n".join([*lines, "Use a file system that every node, and its container, has at that path."]))


def _check_network(workers: WorkerGroup, names: Sequence[str]) -> None:
    address, on_gpus = workers.workers[0].call("listen").result(), all(workers.call("has_gpu"))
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

"""Buckets of weights from one process to another on the same GPU, as a trainer sends them to an engine beside it."""

import multiprocessing
import os
import pickle
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch import Tensor

from gpu_parts.job import Job
from gpu_parts.timing import now
from nemo_rl.distributed.buckets import Bucket, Entry, plan_buckets
from nemo_rl.distributed.channels import CudaIpc
from nemo_rl.distributed.slot import Slot

_received: dict[str, Tensor] = {}  # in the receiver's process


def transfer(job: Job) -> None:
    device, rows = torch.device(job.device), 4 if job.rehearse else 8960
    entries = [
        Entry(f"{layer}.{name}", shape, dtype)
        for layer in range(56)
        for name, shape, dtype in [("weight", (rows, 1536), torch.bfloat16), ("bias", (rows + 1,), torch.float32)]
    ]
    buckets = plan_buckets(entries, 10 * entries[0].nbytes)
    weights = {entry.name: _values(entry, device) for entry in entries}
    # A trainer leaves freed memory in torch's cache, which a bucket could be cut from.
    torch.empty(20 * entries[0].nbytes, dtype=torch.uint8, device=device)
    before = torch.cuda.memory_allocated()

    channel, seconds, is_expandable = CudaIpc(Slot(0, 1, device)), [], []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as receiver:
        for bucket in buckets:
            start = now(job)
            buffer = bucket.allocate(device)
            for name, view in bucket.views(buffer).items():
                view.copy_(weights[name])
            # Pickled as Ray would, since multiprocessing has ways of its own to share tensors.
            receiver.submit(_receive, job, bucket, pickle.dumps(channel.send(buffer))).result()
            seconds.append(now(job) - start)
            is_expandable.append(_is_expandable(buffer))
            buffer.zero_()  # which must not reach the receiver's copy
            del buffer, view
        wrong = receiver.submit(_count_wrong, job, entries).result()

        gib = sum(entry.nbytes for bucket in buckets[1:] for entry in bucket.entries) / 2**30
        figures = {"buckets": len(buckets), "wrong tensors": wrong, "GiB/s after the first": gib / sum(seconds[1:])}
        job.report("the weights arrive", figures, ok=not wrong)
        if job.rehearse:
            job.not_exercised("CUDA's handles, and its allocator's segments. The tickets held the values themselves")
            return
        torch.cuda.ipc_collect()
        kept = torch.cuda.memory_allocated() - before
        job.report("the sender gets its memory back", {"MiB kept": kept / 2**20}, ok=kept < entries[0].nbytes)

    # Root may open expandable segments anyway, so that the weights arrived says nothing of a container's user.
    is_asked_for = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    others = _is_expandable(torch.empty(40 * entries[0].nbytes, dtype=torch.uint8, device=device))
    figures = {"expandable buckets": sum(is_expandable), "other tensors are expandable": str(others)}
    job.report("no bucket is expandable", figures, ok=not any(is_expandable) and (others or not is_asked_for))


def _values(entry: Entry, device: torch.device) -> Tensor:
    """Return values that differ between tensors, and that both processes can draw."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(entry.name.encode()))
    return torch.randn(entry.shape, dtype=entry.dtype, device=device, generator=generator)


def _is_expandable(tensor: Tensor) -> bool:
    if not tensor.is_cuda:
        return False
    return any(
        segment["is_expandable"]
        for segment in torch.cuda.memory_snapshot()
        if segment["address"] <= tensor.data_ptr() < segment["address"] + segment["total_size"]
    )


def _receive(job: Job, bucket: Bucket, ticket: bytes) -> None:
    channel = CudaIpc(Slot(0, 1, torch.device(job.device)))
    with patch("torch.cuda.synchronize") if job.rehearse else nullcontext():
        _received.update(bucket.views(channel.receive(bucket, pickle.loads(ticket))))


def _count_wrong(job: Job, entries: list[Entry]) -> int:
    device = torch.device(job.device)
    return sum(not torch.equal(_received[entry.name], _values(entry, device)) for entry in entries)

"""Measuring one process: its memory and GPU use, and a profile on chosen steps."""

import os
import resource
import socket
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from statistics import fmean
from threading import Thread
from typing import NamedTuple

import torch

from nemo_rl.config.profile import ProfileConfig
from nemo_rl.errors import RunError

UNDER_NSYS = "NSYS_PROFILING_SESSION_ID"  # nsys sets this variable
_SAMPLE_SECONDS = 0.5
_MOST_SAMPLES = 100_000
# The last entry makes the labels. This is global because a profiler covers the whole process.
_labellers: list[Callable[[str], AbstractContextManager[object]]] = [nullcontext]


def label(name: str) -> AbstractContextManager[object]:
    """Return a context that names a stretch of work in the profile, if one is being recorded."""
    return _labellers[-1](name)


class GpuUse(NamedTuple):
    """The use of a whole GPU, by all processes."""

    id: str
    name: str
    utilization: float  # the mean share of time in which a kernel ran
    bytes: int  # the peak of used memory
    watts: float | None


class Usage(NamedTuple):
    """One process's resource use."""

    node: str
    host_bytes: int  # the peak since the process started
    device_bytes: int  # the peak since the process started
    gpu: GpuUse | None  # since the previous reading


class Instruments:
    """Reads this process's resource use, and starts and stops its profilers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recording = ExitStack()
        self._meter = GpuMeter.of(device)

    def usage(self) -> Usage:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if sys.platform != "darwin":  # macOS reports bytes, and Linux KiB
            host *= 1024
        device = torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else host
        return Usage(socket.gethostname(), host, device, self._meter.read() if self._meter else None)

    def start(self, options: ProfileConfig, stem: Path) -> None:
        """Start profiling. The names of the output files begin with `stem`."""
        on_gpu = self._device.type == "cuda"
        stack = self._recording
        stem.parent.mkdir(parents=True, exist_ok=True)
        if on_gpu and options.memory:
            torch.cuda.memory._record_memory_history(max_entries=_MOST_SAMPLES)
            stack.callback(torch.cuda.memory._record_memory_history, None)
            stack.callback(torch.cuda.memory._dump_snapshot, f"{stem}.memory.pickle")
        if on_gpu and options.tool == "nsight":
            if UNDER_NSYS not in os.environ:
                raise RunError("its process was not started under nsys")
            stack.enter_context(torch.cuda.profiler.profile())
            _labellers.append(torch.cuda.nvtx.range)
        if options.tool == "torch":
            activities = [torch.profiler.ProfilerActivity.CPU]
            if on_gpu:
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            profiler = torch.profiler.profile(
                activities=activities,
                record_shapes=options.memory,
                profile_memory=options.memory,
                on_trace_ready=lambda done: done.export_chrome_trace(f"{stem}.trace.json.gz"),
            )
            stack.enter_context(profiler)
            _labellers.append(torch.profiler.record_function)

    def stop(self) -> None:
        """Stop profiling, and write the files."""
        del _labellers[1:]
        self._recording.close()


class GpuMeter:
    """Samples a GPU's utilisation, memory and power on a thread, because NVML reports only the latest moment."""

    def __init__(self, uuid: str) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml = pynvml
        self._id = uuid
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._name = pynvml.nvmlDeviceGetName(self._handle)
        self._samples: deque[tuple[float, int, float | None]] = deque(maxlen=_MOST_SAMPLES)
        Thread(target=_keep_sampling, args=[weakref.WeakMethod(self._sample)], name="nvml", daemon=True).start()

    @classmethod
    def of(cls, device: torch.device) -> "GpuMeter | None":
        if device.type != "cuda" or not torch.cuda.is_available():
            return None
        import pynvml

        with suppress(pynvml.NVMLError):  # a container may have CUDA without NVML
            return cls(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        return None

    def read(self) -> GpuUse | None:
        """Summarise the samples since the previous reading."""
        self._sample()
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        if not samples:
            return None
        busy, used, watts = zip(*samples, strict=True)
        return GpuUse(self._id, self._name, fmean(busy), max(used), None if None in watts else fmean(watts))

    def _sample(self) -> None:
        nvml = self._nvml
        watts = None
        with suppress(nvml.NVMLError):  # not every GPU reports its power
            watts = nvml.nvmlDeviceGetPowerUsage(self._handle) / 1000
        with suppress(nvml.NVMLError):
            busy = nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
            self._samples.append((busy, nvml.nvmlDeviceGetMemoryInfo(self._handle).used, watts))


def _keep_sampling(method: weakref.WeakMethod[Callable[[], None]]) -> None:
    while sample := method():
        sample()
        del sample  # so that the meter can be collected, which ends this thread
        time.sleep(_SAMPLE_SECONDS)

"""A step's speed, and its use of the hardware."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, wait
from statistics import fmean

from nemo_rl.config.cluster import GIB
from nemo_rl.distributed.gpus import identify
from nemo_rl.distributed.instruments import GpuUse, Instruments, Usage
from nemo_rl.metrics import Metrics, prefixed
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.observing.processes import Process, Workers, remote

_WAIT_SECONDS = 1.0


class Meter:
    """Measures each step's throughput, memory and GPU use: the metrics under `perf/` and `gpu/`."""

    def __init__(self, policy: Policy, here: Instruments, devices: int, peak_tflops: float | None) -> None:
        self._policy = policy
        self._here = here  # the driver's instruments
        self._devices = devices
        self._peak_tflops = peak_tflops
        # The policy's running totals at the last reading.
        self._flops = 0.0
        self._seconds = 0.0
        self._asked: dict[Process, Future[Usage]] = {}
        self._latest: dict[Process, Usage] = {}

    def read(self, workers: Workers, metrics: Metrics) -> Metrics:
        """Return the measurements of the step that has just ended, given its other `metrics`."""
        rate = metrics.get("train/tokens", 0) / metrics["time/step"]
        perf = {"tokens_per_second": rate, "tokens_per_second_per_device": rate / self._devices}
        driver = self._here.usage()
        others = self._usage_of(workers)
        perf["driver_memory_gib"] = driver.host_bytes / GIB
        by_role = defaultdict(list)
        for process, usage in others.items():
            by_role[process.role].append(usage)
        if not workers["policy"].slots[0].remote:
            by_role["policy"].append(driver)
        for role, usages in by_role.items():
            perf[f"{role}_memory_gib"] = max(usage.device_bytes for usage in usages) / GIB
        perf |= self._flops_metrics([usage.gpu.name for usage in by_role["policy"] if usage.gpu])
        return prefixed("perf", perf) | gpu_metrics([driver, *others.values()])

    def _usage_of(self, workers: Workers) -> dict[Process, Usage]:
        """Ask the remote workers for their usage. An engine that is too busy to answer keeps its last reading."""
        processes = remote(workers)
        self._collect()
        self._asked = {process: self._asked.get(process) or process.ask("usage") for process in processes}
        wait([future for process, future in self._asked.items() if process.role != "generation"], _WAIT_SECONDS)
        self._collect()
        self._latest = {process: self._latest[process] for process in processes if process in self._latest}
        return self._latest

    def _collect(self) -> None:
        """Take in the answers that have arrived. An error is dropped, as the worker's real calls will report it."""
        for process in [process for process, future in self._asked.items() if future.done()]:
            if not (answer := self._asked.pop(process)).exception():
                self._latest[process] = answer.result()

    def _flops_metrics(self, gpu_names: list[str]) -> Metrics:
        """Return the policy's TFLOP/s since the last reading, and its MFU if the GPU's peak is known."""
        flops = self._policy.flops - self._flops
        seconds = self._policy.training_seconds - self._seconds
        self._flops = self._policy.flops
        self._seconds = self._policy.training_seconds
        if not seconds:
            return {}
        tflops = flops / seconds / len(self._policy.workers) / 1e12
        metrics = {"tflops_per_device": tflops}
        known_peaks = [gpu.tflops for name in gpu_names if (gpu := identify(name))]
        peak = self._peak_tflops
        if not peak and known_peaks:
            peak = fmean(known_peaks)
        if peak:
            metrics["mfu"] = tflops / peak
        return metrics


def gpu_metrics(usages: Iterable[Usage]) -> Metrics:
    """Return the GPUs' utilization, memory and power, over all nodes and for each. A shared GPU counts once."""
    nodes: dict[str, dict[str, GpuUse]] = defaultdict(dict)
    for usage in usages:
        if usage.gpu:
            nodes[usage.node][usage.gpu.id] = usage.gpu
    if not nodes:
        return {}
    all_gpus = [gpu for gpus in nodes.values() for gpu in gpus.values()]
    metrics = prefixed("gpu", _summarize(all_gpus))
    for node, gpus in nodes.items():
        metrics |= prefixed(f"gpu/{node}", _summarize(list(gpus.values())))
    return metrics


def _summarize(gpus: list[GpuUse]) -> Metrics:
    metrics = {
        "utilization": fmean(gpu.utilization for gpu in gpus),
        "memory_gib": max(gpu.bytes for gpu in gpus) / GIB,
    }
    watts = [gpu.watts for gpu in gpus if gpu.watts is not None]
    if watts:
        metrics["watts"] = sum(watts)
    return metrics

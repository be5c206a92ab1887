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
    def __init__(self, policy: Policy, here: Instruments, devices: int, peak_tflops: float | None) -> None:
        self._policy, self._here, self._devices, self._peak_tflops = policy, here, devices, peak_tflops
        self._flops = self._seconds = 0.0
        self._asked: dict[Process, Future[Usage]] = {}
        self._latest: dict[Process, Usage] = {}

    def read(self, workers: Workers, metrics: Metrics) -> Metrics:
        """`metrics` are those of the step that has just ended."""
        rate = metrics.get("train/tokens", 0) / metrics["time/step"]
        own = {"tokens_per_second": rate, "tokens_per_second_per_device": rate / self._devices}
        driver, others = self._here.usage(), self._usage_of(workers)
        own["driver_memory_gib"] = driver.host_bytes / GIB
        by_role = defaultdict(list)
        for process, usage in others.items():
            by_role[process.role].append(usage)
        if not workers["policy"].slots[0].remote:
            by_role["policy"].append(driver)
        own |= {f"{role}_memory_gib": max(u.device_bytes for u in usages) / GIB for role, usages in by_role.items()}
        own |= self._arithmetic([usage.gpu.name for usage in by_role["policy"] if usage.gpu])
        return prefixed("perf", own) | gpu_metrics([driver, *others.values()])

    def _usage_of(self, workers: Workers) -> dict[Process, Usage]:
        """A busy engine's last reading stands in. A worker's fault is for its real calls to find."""
        processes = remote(workers)
        self._collect()
        self._asked = {process: self._asked.get(process) or process.ask("usage") for process in processes}
        wait([future for process, future in self._asked.items() if process.role != "generation"], _WAIT_SECONDS)
        self._collect()
        self._latest = {process: self._latest[process] for process in processes if process in self._latest}
        return self._latest

    def _collect(self) -> None:
        for process in [process for process, future in self._asked.items() if future.done()]:
            if not (answer := self._asked.pop(process)).exception():
                self._latest[process] = answer.result()

    def _arithmetic(self, gpu_names: list[str]) -> Metrics:
        flops, seconds = self._policy.flops - self._flops, self._policy.training_seconds - self._seconds
        self._flops, self._seconds = self._policy.flops, self._policy.training_seconds
        if not seconds:
            return {}
        known = [gpu.tflops for name in gpu_names if (gpu := identify(name))]
        tflops, peak = flops / seconds / len(self._policy.workers) / 1e12, self._peak_tflops or (known and fmean(known))
        return {"tflops_per_device": tflops} | ({"mfu": tflops / peak} if peak else {})


def gpu_metrics(usages: Iterable[Usage]) -> Metrics:
    """For each node, and over all. Roles that share a GPU have each read it."""
    nodes: dict[str, dict[str, GpuUse]] = defaultdict(dict)
    for usage in usages:
        if usage.gpu:
            nodes[usage.node][usage.gpu.id] = usage.gpu
    groups = {f"gpu/{node}": list(gpus.values()) for node, gpus in nodes.items()}
    metrics = Metrics()
    for prefix, gpus in ({"gpu": [gpu for own in groups.values() for gpu in own]} | groups).items() if nodes else ():
        own = {"utilization": fmean(gpu.utilization for gpu in gpus), "memory_gib": max(g.bytes for g in gpus) / GIB}
        watts = [gpu.watts for gpu in gpus if gpu.watts is not None]
        metrics |= prefixed(prefix, own | ({"watts": sum(watts)} if watts else {}))
    return metrics

"""The memory planner's part in a launch: it measures the GPUs, chooses the open options, and tells the user."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from nemo_rl.config.cluster import GIB
from nemo_rl.distributed.gpu_memory import measure_cluster
from nemo_rl.distributed.virtual_cluster import VirtualCluster
from nemo_rl.runtime.plan.memory.choosing import choose
from nemo_rl.runtime.plan.memory.fitting import shortages
from nemo_rl.runtime.plan.memory.text import describe_choices
from nemo_rl.runtime.plan.run_plan import RunPlan

log = logging.getLogger("nemo_rl")


class MemoryPlanner:
    """Completes a plan once its devices are known."""

    def __init__(self, plan: RunPlan, say: Callable[[str], None]) -> None:
        self.plan = plan
        self._say = say
        self._settled: RunPlan | None = None

    def settle(self, clusters: Mapping[str, VirtualCluster]) -> RunPlan:
        """Measure the GPUs, and return the plan with the values to run with. `clusters` are reserved and still empty.

        It chooses only once: after a fault, workers that are still dying would count as other programs.
        """
        if self._settled is None:
            gpus = {}
            for home, shape in self.plan.shapes.items():
                if shape.gpus_per_node and (gpu := measure_cluster(clusters[home])):
                    gpus[home] = gpu
            self._settled = choose(replace(self.plan, gpus=gpus))
            for line in describe_choices(self._settled):
                self._say(line)
            _warn_of_memory(self._settled)
            _warn_of_pauses(self._settled)
        return self._settled


def _warn_of_memory(plan: RunPlan) -> None:
    """Warn if the run may not fit. It is not refused, because rows are often far shorter than their limit."""
    shape = plan.shapes["policy"]
    # A cluster's nodes may be larger than this one. In `eval` nothing is lost, and a CPU's memory grows by need.
    if not shape.gpus_per_node and (shape.address or plan.config.algorithm == "eval"):
        return
    if short := shortages(plan):
        phase, available = short[0]
        log.warning(
            "With samples of full length, %s takes about %.1f GiB on a device that has %.1f to give. "
            "`nemo-rl plan` proposes what fits.",
            phase.name,
            phase.total / GIB,
            available / GIB,
        )


def _warn_of_pauses(plan: RunPlan) -> None:
    engine = plan.engine
    if engine and engine.options.offload and plan.config.max_staleness and plan.engine_home == "policy":
        log.warning("The engines pause while the policy trains on their GPUs. generation.cluster gives them their own.")

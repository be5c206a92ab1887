"""Options of the `cluster` section."""

from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from nemo_rl.config.section import Section


class RayConfig(Section):
    address: str | None = None
    """A running cluster to join, as `HOST:PORT` or `auto`. Null takes `RAY_ADDRESS`, or else starts a private one."""


class DevicesConfig(Section):
    """Devices for one role alone."""

    num_nodes: PositiveInt = 1
    """Machines for this role's own workers."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs on each that it has to itself, beside those of `cluster`. With nothing set here it shares the policy's."""
    workers_per_node: PositiveInt | None = None
    """Its own workers on each, where there are no GPUs."""

    @property
    def is_set(self) -> bool:
        return self != DevicesConfig()

    @property
    def gpus_beside_gpus(self) -> int:
        """On each node, in a run whose policy is on GPUs."""
        return (self.workers_per_node or 1) if self.gpus_per_node is None else self.gpus_per_node

    @model_validator(mode="after")
    def _one_worker_per_gpu(self) -> Self:
        if self.gpus_per_node and self.workers_per_node not in (None, self.gpus_per_node):
            raise ValueError(
                f"workers_per_node ({self.workers_per_node}) must equal gpus_per_node ({self.gpus_per_node}); "
                "for CPU workers, set gpus_per_node=0"
            )
        return self


class ClusterConfig(DevicesConfig):
    num_nodes: PositiveInt = 1
    """Machines to run on."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs on each machine, with one worker each; 0 runs on CPUs. Null takes those that other roles leave."""
    workers_per_node: PositiveInt | None = None
    """Workers on each machine. Null is one per GPU, or one where there are no GPUs."""
    ray: RayConfig = RayConfig()

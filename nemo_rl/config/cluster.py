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
    """Machines for this model's own workers."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs on each that it has to itself, beside those of `cluster`. With nothing set here it shares the policy's."""
    workers_per_node: PositiveInt | None = None
    """Its own workers on each, where there are no GPUs."""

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
    """GPUs on each machine, with one worker each; 0 runs on CPUs. Null takes as many as this machine has."""
    workers_per_node: PositiveInt | None = None
    """Workers on each machine. Null is one per GPU, or one where there are no GPUs."""
    ray: RayConfig = RayConfig()

"""Options of the `cluster` section."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.section import Section

GIB = 2**30
_FEWEST_PORTS = 100  # each of Ray's servers and workers on a node takes one

Port = Annotated[int, Field(ge=1024, le=65535)]


class RayConfig(Section):
    address: str | None = None
    """A running cluster to join, as `HOST:PORT` or `auto`. Null takes `RAY_ADDRESS`, or else starts a private one."""
    object_store_memory: float | None = Field(None, ge=0.1)
    """GiB of shared memory on each node for data on its way to and from workers. Null is up to 30% of the memory."""
    dashboard_port: Port | None = None
    """Serve Ray's dashboard at this port of the first node's loopback. Null serves none."""


class NetworkConfig(Section):
    interface: str | None = Field(None, min_length=1)
    """The network interface for Ray, gloo and NCCL, such as `ib0`. Null is loopback on one machine."""
    port_range: tuple[Port, Port] | None = None
    """The first and the last port at which Ray may listen. Null takes any that are free."""

    @model_validator(mode="after")
    def _has_enough_ports(self) -> Self:
        if self.port_range and self.port_range[1] - self.port_range[0] + 1 < _FEWEST_PORTS:
            raise ValueError(f"port_range must be [first, last], and span at least {_FEWEST_PORTS} ports")
        return self


class ResourcesConfig(Section):
    cpu_per_worker: float | None = Field(None, ge=0.01)
    """Cores that each worker reserves and computes on. Null reserves one, and shares out the node's as threads."""
    memory_per_worker: PositiveFloat | None = None
    """GiB that each worker reserves, so that it goes only to a node that has them. It is no limit."""
    gpu_memory_fraction: float | None = Field(None, gt=0, le=1)
    """The most of its GPU's memory that a worker's process may allocate. Null is all."""


class _Devices(Section):
    num_nodes: PositiveInt | None = None
    gpus_per_node: NonNegativeInt | None = None
    workers_per_node: PositiveInt | None = None

    @model_validator(mode="after")
    def _one_worker_per_gpu(self) -> Self:
        if self.gpus_per_node and self.workers_per_node not in (None, self.gpus_per_node):
            raise ValueError(
                f"workers_per_node ({self.workers_per_node}) must equal gpus_per_node ({self.gpus_per_node}); "
                "for CPU workers, set gpus_per_node=0"
            )
        return self


class DevicesConfig(_Devices):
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

    def gpus_beside_gpus(self, default: int) -> int:
        """On each node, in a run whose policy is on GPUs."""
        return (self.workers_per_node or default) if self.gpus_per_node is None else self.gpus_per_node


class ClusterConfig(_Devices):
    num_nodes: PositiveInt | None = None
    """Machines to run on. Null is 1, or in a Slurm job the nodes that other roles leave."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs on each machine, with one worker each; 0 runs on CPUs. Null takes those that other roles leave."""
    workers_per_node: PositiveInt | None = None
    """Workers on each machine. Null is one per GPU, or one where there are no GPUs."""
    ray: RayConfig = RayConfig()
    network: NetworkConfig = NetworkConfig()
    resources: ResourcesConfig = ResourcesConfig()

"""Options of the `cluster` section."""

from operator import attrgetter
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.conditions import WITHOUT_RAY
from nemo_rl.config.marks import COMMON, Context, UnusedIf
from nemo_rl.config.section import Section

GIB = 2**30
_FEWEST_PORTS = 100  # each of Ray's servers and workers on a node takes one

Port = Annotated[int, Field(ge=1024, le=65535)]


def _differs_from_the_job(run: Context) -> bool:
    if run.facts.job_cluster is None:
        return False
    value_in = attrgetter(run.key.removeprefix("cluster."))
    return bool(value_in(run.config.cluster) != value_in(run.facts.job_cluster))


_JOB_STARTED_RAY = UnusedIf("the job's Ray has started with only the keys on the sbatch line", _differs_from_the_job)
_RAY_IS_RUNNING = UnusedIf(
    "the run joins a Ray cluster that has started already",
    lambda run: run.facts.ray_address and run.facts.job_cluster is None,
)
_NO_DASHBOARD = UnusedIf("the package ray[default] is not installed", lambda run: not run.facts.has_dashboard)
_NO_GPUS = UnusedIf(
    "the workers run on CPUs", lambda run: not any(workers.on_gpus for workers in run.facts.workers.values())
)


class RayConfig(Section):
    """The Ray cluster that the workers run in."""

    address: str | None = None
    """A running cluster to join, as `HOST:PORT` or `auto`. Null uses `RAY_ADDRESS` if it is set, and otherwise starts a
    private cluster."""
    object_store_memory: Annotated[float | None, _JOB_STARTED_RAY, _RAY_IS_RUNNING] = Field(None, ge=0.1)
    """GiB of shared memory on each node for data that is sent to and from workers. Null is up to 30% of the memory."""
    dashboard_port: Annotated[Port | None, _JOB_STARTED_RAY, _RAY_IS_RUNNING, _NO_DASHBOARD] = None
    """Serve Ray's dashboard at this port, on the first node's loopback address. Null serves no dashboard."""


class NetworkConfig(Section):
    """How the nodes reach each other."""

    interface: str | None = Field(None, min_length=1)
    """The network interface for Ray, gloo and NCCL, such as `ib0`. Null is loopback on one machine."""
    port_range: Annotated[tuple[Port, Port] | None, _JOB_STARTED_RAY, _RAY_IS_RUNNING] = None
    """The first and the last port that Ray may listen on. Null uses any free ports."""

    @model_validator(mode="after")
    def _has_enough_ports(self) -> Self:
        if self.port_range and self.port_range[1] - self.port_range[0] + 1 < _FEWEST_PORTS:
            raise ValueError(f"port_range must be [first, last], and span at least {_FEWEST_PORTS} ports")
        return self


class ResourcesConfig(Section):
    """What each worker reserves."""

    cpu_per_worker: float | None = Field(None, ge=0.01)
    """CPU cores that each worker reserves and computes on. Null reserves one, and divides the node's cores among the
    workers as threads."""
    memory_per_worker: PositiveFloat | None = None
    """GiB of memory that each worker reserves, so that it is only placed on a node that has them. It is not a limit."""
    gpu_memory_fraction: Annotated[float | None, _NO_GPUS] = Field(None, gt=0, le=1)
    """The largest fraction of its GPU's memory that a worker's process may allocate. Null is all of it."""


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
    """Devices that one role, such as the engines or the critic, has to itself."""

    num_nodes: PositiveInt = 1
    """The number of machines for this role's own workers."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs that the role has to itself on each machine, in addition to those of `cluster`. If nothing in this section
    is set, the role shares the policy's devices."""
    workers_per_node: PositiveInt | None = None
    """The role's own workers on each machine, for a run on CPUs."""

    @property
    def is_set(self) -> bool:
        """Whether the role has devices of its own."""
        return self != DevicesConfig()

    def gpus_beside_gpus(self, default: int) -> int:
        """Return the role's GPUs on each node, in a run whose policy is on GPUs."""
        if self.gpus_per_node is not None:
            return self.gpus_per_node
        return self.workers_per_node or default


class ClusterConfig(_Devices):
    """The machines and devices that the policy is trained on."""

    num_nodes: PositiveInt | None = None
    """The number of machines. Null is 1, or in a Slurm job all the nodes that other roles do not take."""
    gpus_per_node: Annotated[NonNegativeInt | None, COMMON] = None
    """GPUs on each machine, with one worker for each. 0 runs on CPUs. Null uses all that other roles do not take."""
    workers_per_node: PositiveInt | None = None
    """Workers on each machine. Null is one per GPU, or one where there are no GPUs."""
    ray: Annotated[RayConfig, WITHOUT_RAY] = RayConfig()
    network: Annotated[NetworkConfig, WITHOUT_RAY] = NetworkConfig()
    resources: ResourcesConfig = ResourcesConfig()

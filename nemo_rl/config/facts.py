"""What is known of a run once it is planned, and cannot be read from its config."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from nemo_rl.config.cluster import ClusterConfig


class Workers(NamedTuple):
    """The workers that one role runs on."""

    num_nodes: int
    per_node: int
    on_gpus: bool

    @property
    def total(self) -> int:
        return self.num_nodes * self.per_node


@dataclass(frozen=True)
class RunFacts:
    """The facts that decide, together with the config, whether an option has an effect.

    A fact that is None does not apply to the run, or is not known. No option is called unused because of it.
    """

    workers: dict[str, Workers]  # of the policy, and of each role that has devices of its own
    in_process: bool = False  # the only worker lives in the driver's process, without Ray
    ray_address: str | None = None  # of a Ray cluster that was running already
    job_cluster: "ClusterConfig | None" = None  # the options with which a Slurm job started that cluster
    has_dashboard: bool = True  # whether Ray's dashboard is installed
    is_vision_model: bool | None = None
    has_experts: bool | None = None
    engine: str | None = None  # `generation.backend`, with `auto` resolved
    holds_a_reference: bool = False  # whether the reference model has weights of its own
    estimator_reads: frozenset[str] | None = None  # names of the options that the advantage estimator takes
    loss_reads: frozenset[str] | None = None  # names of the options that the policy loss takes
    update_size: int | None = None  # samples in one optimizer update
    steps_per_epoch: int | None = None
    total_steps: int | None = None

    def workers_of(self, role: str) -> Workers:
        """Return a role's own workers, or the policy's if it shares those."""
        return self.workers.get(role, self.workers["policy"])

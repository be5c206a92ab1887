"""Starting the engines and the models of a run that samples, each where its placement puts it."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from nemo_rl.algorithms.placement import Placement, needs_processes
from nemo_rl.algorithms.sampling import SamplingPlan
from nemo_rl.algorithms.shared_paths import shared_paths
from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.faults import needing_memory
from nemo_rl.distributed.patience import Patience
from nemo_rl.distributed.residency import Residency
from nemo_rl.distributed.virtual_cluster import VirtualCluster, open_clusters
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.environments.rewards import Rewards
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.weight_sync import WeightSync
from nemo_rl.rollouts.endpoint.server import listen, serving, url_of
from nemo_rl.rollouts.endpoint.service import Service
from nemo_rl.rollouts.episode import Player
from nemo_rl.rollouts.rollouts import Rollouts

log = logging.getLogger("nemo_rl")


@contextmanager
def open_roles(
    config: RunConfig, plan: SamplingPlan, shapes: Placement, patience: Patience, resumed: Checkpoint | None = None
) -> Iterator["Roles"]:
    overlaps = bool(config.max_staleness) or config.serves
    apart, paths = needs_processes(config, plan.engine.backend), shared_paths(config, resumed)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(config.generation.endpoint)) if config.serves else None
        clusters = stack.enter_context(
            open_clusters(
                *shapes.values(), plugins=config.plugins, needs_processes=apart, patience=patience, paths=paths
            )
        )
        loop = stack.enter_context(EventLoop(background=overlaps))
        roles = Roles(config, plan, shapes, dict(zip(shapes, clusters, strict=True)), loop)
        if listener:
            service = _service(config, plan, roles.generation)
            stack.enter_context(serving(listener, service, config.generation.endpoint.api_key))
            log.warning("The policy is served at %s", url_of(listener))
        yield roles


def _service(config: RunConfig, plan: SamplingPlan, generation: Generation) -> Service:
    sizes = plan.engine.max_seq_len, plan.engine.recipe.config().get_text_config().vocab_size
    seats = asyncio.Semaphore(max(1, min(config.generation.max_num_seqs, config.generation.replica_capacity) // 2))
    return Service(generation, plan.renderer.template, plan.sampling, config.policy.model_name, *sizes, seats)


class Roles:
    def __init__(
        self,
        config: RunConfig,
        plan: SamplingPlan,
        shapes: Placement,
        clusters: dict[str, VirtualCluster],
        loop: EventLoop,
    ) -> None:
        self._config, self._plan = config, plan
        self._residencies = {home: Residency() for home in shapes}
        # The engines go first, while the devices are empty: vLLM sizes its cache by the memory that is free.
        home, engine = "generation" if "generation" in shapes else "policy", plan.engine
        replicas = shapes[home].world_size // engine.workers_per_replica
        with needing_memory("starting the engines", engine.memory_advice):
            workers = clusters[home].start("generation", EngineWorker, engine, collective=True, replicas=replicas)
        decode = partial(plan.renderer.text, special_tokens=True)
        self.generation = Generation(workers, engine, decode, self._residencies[home], loop)
        self._workers = {
            home: cluster.start(home, PolicyWorker, collective=True)
            for home, cluster in clusters.items()
            if home != "generation"
        }

    @property
    def workers(self) -> dict[str, WorkerGroup]:
        return self._workers | {"generation": self.generation.workers}

    def start(self, name: str) -> Policy:
        role = self._plan.cast[name]
        return Policy(self._workers[role.home], name, role.spec, role.budget, self._residencies[role.home])

    def rollouts(self, policy: Policy, rewards: Rewards, seed: int, version: int = 0) -> Rollouts:
        config, plan = self._config, self._plan
        judge = self.start("reward") if rewards.has_a_model else None
        player = Player(self.generation, plan.renderer, plan.environment, plan.engine.max_seq_len)
        sync = WeightSync(policy, self.generation, config.generation.sync_bucket_bytes, config.recovery.max_restarts)
        return Rollouts(player, sync, seed, rewards, judge, version)

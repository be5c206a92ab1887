"""Starting the engines and the models of a run that samples, each where its placement puts it."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.faults import needing_memory
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.distributed.virtual_cluster import VirtualCluster, open_clusters
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.environments.rewards import Rewards
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.weight_sync import WeightSync
from nemo_rl.rollouts.agent import hosting_agents
from nemo_rl.rollouts.endpoint.server import Authenticator, authenticator, listen, serving, url_of
from nemo_rl.rollouts.endpoint.service import Service, Visit
from nemo_rl.rollouts.episode_builder import Stage
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.rollouts.runner import EpisodeRunner
from nemo_rl.runtime.plan.memory.launching import MemoryPlanner
from nemo_rl.runtime.plan.placement import Placement, needs_processes
from nemo_rl.runtime.plan.sampling import SamplingPlan
from nemo_rl.runtime.plan.shared_paths import shared_paths

log = logging.getLogger("nemo_rl")


@contextmanager
def open_roles(
    config: RunConfig,
    plan: SamplingPlan,
    shapes: Placement,
    planner: MemoryPlanner,
    timeouts: Timeouts,
    resumed: Checkpoint | None = None,
) -> Iterator["Roles"]:
    overlaps = bool(config.max_staleness) or config.serves
    apart, paths = needs_processes(config, plan.engine.backend), shared_paths(config, resumed)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(config.generation.endpoint)) if config.serves else None
        clusters = stack.enter_context(
            open_clusters(
                *shapes.values(), plugins=config.plugins, needs_processes=apart, timeouts=timeouts, paths=paths
            )
        )
        homes = dict(zip(shapes, clusters, strict=True))
        settled = planner.settle(homes)
        assert settled.engine
        plan = replace(plan, engine=settled.engine, cast={role.name: role for role in settled.roles})
        loop = stack.enter_context(EventLoop(background=overlaps))
        roles = Roles(config, plan, shapes, homes, loop)
        if plan.environments.agent:
            roles.runner = stack.enter_context(hosting_agents(roles.runner, config.policy.model_name))
        if listener:
            stack.enter_context(serving(listener, loop, _public(config, plan, roles.runner.stage)))
            log.warning("The policy is served at %s", url_of(listener))
        yield roles


def _public(config: RunConfig, plan: SamplingPlan, stage: Stage) -> Authenticator:
    options = plan.engine.options
    assert options.max_num_seqs
    seats = asyncio.Semaphore(max(1, min(options.max_num_seqs, options.replica_capacity) // 2))
    service = Service(stage, config.policy.model_name, partial(Visit, stage, plan.sampling, seats))
    return authenticator(service, config.generation.endpoint.api_key)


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
        self._colocations = {home: Colocation() for home in shapes}
        # The engines go first, while the devices are empty: vLLM sizes its cache by the memory that is free.
        home, engine = "generation" if "generation" in shapes else "policy", plan.engine
        replicas = shapes[home].world_size // engine.workers_per_replica
        with needing_memory("starting the engines", engine.memory_advice):
            workers = clusters[home].start("generation", EngineWorker, engine, collective=True, replicas=replicas)
        decode = plan.renderer.template.decode
        self.generation = Generation(workers, engine, decode, self._colocations[home], loop)
        sizes = engine.max_seq_len, engine.recipe.config().get_text_config().vocab_size
        self.runner = EpisodeRunner(Stage(self.generation, plan.renderer, plan.replies, *sizes), plan.environments)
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
        return Policy(self._workers[role.home], name, role.spec, role.budget, self._colocations[role.home])

    def rollouts(self, policy: Policy, rewards: Rewards, seed: int, version: int = 0) -> Rollouts:
        config, judge = self._config, self.start("reward") if rewards.has_a_model else None
        bucket_bytes = self._plan.engine.options.sync_bucket_bytes
        sync = WeightSync(policy, self.generation, bucket_bytes, config.recovery.max_restarts)
        return Rollouts(self.runner, sync, seed, rewards, judge, version)

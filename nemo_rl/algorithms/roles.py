"""Starting the engines and the models of a run that samples, each where its placement puts it."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from nemo_rl.algorithms.placement import Placement, needs_processes, parks
from nemo_rl.algorithms.preflight import plan_budget
from nemo_rl.algorithms.sampling import Reward, SamplingPlan
from nemo_rl.algorithms.shared_paths import shared_paths
from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.parallel import OffloadConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.faults import needing_memory
from nemo_rl.distributed.patience import Patience
from nemo_rl.distributed.residency import Residency
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import VirtualCluster, open_clusters
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.environments.reward_model import RewardModel
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.environments.single_turn import SingleTurn
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.planner import Budget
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
        self._config, self._plan, self._shapes, self._clusters = config, plan, shapes, clusters
        self._residencies = {home: Residency() for home in shapes}
        # The engines go first, while the devices are empty: vLLM sizes its cache by the memory that is free.
        home, engine = self._home("generation"), plan.engine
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

    def shape(self, role: str) -> ClusterShape:
        return self._shapes[self._home(role)]

    def add(self, role: str, spec: ModelSpec, budget: Budget) -> Policy:
        home = self._home(role)
        if spec.offload.parameters is None:
            parked = parks(self._shapes, home, self._plan.engine.backend)
            spec = replace(spec, offload=spec.offload.model_copy(update={"parameters": parked}))
        return Policy(self._workers[home], role, spec, budget, self._residencies[home])

    def rollouts(self, policy: Policy, reward: Reward | None, seed: int, version: int = 0) -> Rollouts:
        judge, config = None, self._config
        if isinstance(reward, RewardModel):
            # It may be of any family and size, so it is only sharded over all workers, which always fits.
            offload = OffloadConfig(parameters=config.policy.offload.reward_model)
            spec = ModelSpec(reward.recipe, config.policy.precision, offload=offload)
            judge = partial(
                reward.score, self.add("reward", spec, plan_budget(config.policy, None, self.shape("reward")))
            )
        environment = partial(SingleTurn, reward if isinstance(reward, RewardPool) else None)
        player = Player(self.generation, self._plan.renderer, environment, self._plan.engine.max_seq_len)
        sync = WeightSync(policy, self.generation, config.generation.sync_bucket_bytes, config.recovery.max_restarts)
        return Rollouts(player, sync, seed, judge, version)

    def _home(self, role: str) -> str:
        return role if role in self._shapes else "policy"

"""Starting the engines and the models of a run that samples, each where its placement puts it."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.faults import explain_out_of_memory
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.distributed.virtual_cluster import VirtualCluster, open_clusters
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.environments.rewards import Rewards
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.weight_sync import WeightSync
from nemo_rl.rollouts.episode_builder import RolloutContext
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.rollouts.runner import EpisodeRunner
from nemo_rl.runtime.plan.memory.launching import MemoryPlanner
from nemo_rl.runtime.plan.run_plan import RunPlan
from nemo_rl.runtime.plan.sampling import SamplingPlan

if TYPE_CHECKING:
    from nemo_rl.rollouts.endpoint.server import Authenticator

log = logging.getLogger("nemo_rl")


@contextmanager
def open_roles(
    planner: MemoryPlanner, sampling: SamplingPlan, timeouts: Timeouts, resumed: Checkpoint | None = None
) -> Iterator["Roles"]:
    """Reserve the plan's devices, and start the engines and the empty workers that the models are then loaded on."""
    plan = planner.plan
    with ExitStack() as stack:
        listener = None
        if plan.endpoint:  # the web server is imported only by the runs that serve
            from nemo_rl.rollouts.endpoint.server import listen, serving, url_of

            listener = stack.enter_context(listen(plan.endpoint))
        clusters = stack.enter_context(
            open_clusters(
                *plan.shapes.values(),
                plugins=plan.plugins,
                needs_processes=plan.needs_processes,
                timeouts=timeouts,
                paths=plan.shared_paths(resumed),
            )
        )
        homes = dict(zip(plan.shapes, clusters, strict=True))
        plan = planner.settle(homes)
        loop = stack.enter_context(EventLoop(background=plan.samples_while_training))
        roles = Roles(plan, sampling, homes, loop)
        if sampling.environments.agent:
            from nemo_rl.rollouts.agent import hosting_agents

            roles.runner = stack.enter_context(hosting_agents(roles.runner, plan.model_name, sampling.sampling))
        if listener:
            stack.enter_context(serving(listener, loop, _public_endpoint(plan, sampling, roles.runner.stage)))
            log.warning("The policy is served at %s", url_of(listener))
        yield roles


def _public_endpoint(plan: RunPlan, sampling: SamplingPlan, stage: RolloutContext) -> "Authenticator":
    from nemo_rl.rollouts.endpoint.server import authenticator
    from nemo_rl.rollouts.endpoint.service import CompletionService, RequestSession

    assert plan.engine
    options = plan.engine.options
    assert options.max_num_seqs
    # Visitors get at most half of an engine, so that they cannot starve training.
    seats = asyncio.Semaphore(max(1, min(options.max_num_seqs, options.replica_capacity) // 2))
    service = CompletionService(stage, plan.model_name, partial(RequestSession, stage, sampling.sampling, seats))
    return authenticator(service, options.endpoint.api_key)


class Roles:
    """The running engines, and the workers on which `start` loads the policy and the other models."""

    def __init__(
        self, plan: RunPlan, sampling: SamplingPlan, clusters: dict[str, VirtualCluster], loop: EventLoop
    ) -> None:
        self._plan = plan
        self._colocations = {home: Colocation() for home in plan.shapes}
        # The engines go first, while the devices are empty: vLLM sizes its cache by the memory that is free.
        home = plan.engine_home
        engine = plan.engine
        assert engine
        replicas = plan.shapes[home].world_size // engine.workers_per_replica
        with explain_out_of_memory("starting the engines", engine.memory_advice):
            workers = clusters[home].start("generation", EngineWorker, engine, collective=True, replicas=replicas)
        decode = sampling.renderer.template.decode
        self.generation = Generation(workers, engine, decode, self._colocations[home], loop)
        vocab_size = engine.recipe.config().get_text_config().vocab_size
        stage = RolloutContext(self.generation, sampling.renderer, sampling.replies, engine.max_seq_len, vocab_size)
        self.runner = EpisodeRunner(stage, sampling.environments)
        self._workers = {
            home: cluster.start(home, PolicyWorker, collective=True)
            for home, cluster in clusters.items()
            if home != "generation"
        }

    def __contains__(self, name: str) -> bool:
        return any(role.name == name for role in self._plan.roles)

    @property
    def workers(self) -> dict[str, WorkerGroup]:
        return self._workers | {"generation": self.generation.workers}

    @property
    def devices(self) -> int:
        return sum(shape.world_size for shape in self._plan.shapes.values())

    def start(self, name: str) -> Policy:
        """Load the model of a role, such as `policy` or `critic`."""
        role = self._plan.role(name)
        return Policy(self._workers[role.home], name, role.spec, role.budget, self._colocations[role.home])

    def rollouts(self, policy: Policy, rewards: Rewards, seed: int, version: int = 0) -> Rollouts:
        """Connect the engines to the policy, whose weights are those of step `version`, and to the rewards."""
        reward_model = self.start("reward") if rewards.has_a_model else None
        return Rollouts(self.runner, self.weight_sync(policy), seed, rewards, reward_model, version)

    def weight_sync(self, policy: Policy) -> WeightSync:
        """Return what gives the engines the policy's weights."""
        bucket_bytes = self.generation.spec.options.sync_bucket_bytes
        return WeightSync(policy, self.generation, bucket_bytes, self._plan.max_restarts)

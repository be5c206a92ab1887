"""Setting up what samples and what scores the samples, for RL and evaluation alike."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from nemo_rl.algorithms.preflight import ModelPlan, plan_budget
from nemo_rl.config.generation import VllmConfig
from nemo_rl.config.parallel import OffloadConfig
from nemo_rl.config.policy import LoraConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.data.prompts import Renderer
from nemo_rl.data.task import Task
from nemo_rl.distributed.residency import Residency
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import VirtualCluster
from nemo_rl.environments.reward_model import RewardModel
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.environments.single_turn import SingleTurn
from nemo_rl.errors import UserError
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import EngineSpec, Sampling
from nemo_rl.models.generation.vllm import settings as vllm
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.rollouts.episode import Player
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.tracking.text import abridged

log = logging.getLogger("nemo_rl")

Reward = RewardPool | RewardModel


@contextmanager
def open_reward(config: RunConfig) -> Iterator[Reward]:
    env = getattr(config, config.algorithm).env
    if env.reward_model:
        yield RewardModel(env.reward_model, f"{config.algorithm}.env.reward")
    else:
        with RewardPool(env, config.plugins) as pool:
            yield pool


@dataclass(frozen=True)
class SamplingPlan:
    engine: EngineSpec
    sampling: Sampling
    renderer: Renderer

    def example(self, task: Task) -> str:
        prompt = self.renderer.text(self.renderer.prompt(task.messages, task.tools), special_tokens=True)
        return f"A prompt ({task.location}):\n{abridged(prompt)}⟦the sampled response⟧\n"


def plan_sampling(config: RunConfig, model: ModelPlan, shape: ClusterShape) -> SamplingPlan:
    options, length = config.generation, model.max_seq_len
    for key, limit in [
        ("generation.max_new_tokens", options.max_new_tokens),
        ("data.max_prompt_length", config.data.max_prompt_length),
    ]:
        require_below(key, limit, length)
    max_prompt_length = config.data.max_prompt_length or length - (options.max_new_tokens or 1)
    renderer = Renderer(model.template, max_prompt_length, config.data)
    stops = frozenset(model.generation_config.eos_token_id)
    sampling = Sampling(options.max_new_tokens or length, options.temperature, options.top_p, options.top_k, stops)
    engine = EngineSpec("builtin", replace(model.recipe, lora=LoraConfig()), config.policy.precision, length, options)
    on_gpu_with_vllm = shape.device.type == "cuda" and vllm.installed_version()
    if options.backend == "vllm" or (options.backend == "auto" and on_gpu_with_vllm):
        vllm.check(options.vllm_cfg, shape.device)
        engine = replace(engine, backend="vllm")
    elif options.vllm_cfg != VllmConfig():
        log.warning("generation.vllm_cfg has no effect: the engine is builtin.")
    return SamplingPlan(engine, sampling, renderer)


def require_below(key: str, limit: int | None, max_seq_len: int) -> None:
    if limit and limit >= max_seq_len:
        raise UserError(f"{key} ({limit}) must be below policy.max_seq_len ({max_seq_len}): prompt plus response")


class Roles:
    """The engines and the models that take turns with them on one cluster."""

    def __init__(self, config: RunConfig, plan: SamplingPlan, cluster: VirtualCluster, shape: ClusterShape) -> None:
        self._config, self._plan, self._shape = config, plan, shape
        self._residency = Residency()
        # The engines go first, while the devices are empty: vLLM sizes its cache by the memory that is free.
        self._generation = Generation(cluster.start("generation", EngineWorker, plan.engine), self._residency)
        self._workers = cluster.start("policy", PolicyWorker, collective=True)

    def add(self, role: str, spec: ModelSpec, budget: Budget) -> Policy:
        return Policy(self._workers, role, spec, budget, self._residency)

    def rollouts(self, policy: Policy, reward: Reward | None, seed: int) -> Rollouts:
        judge, config = None, self._config
        if isinstance(reward, RewardModel):
            # It may be of any family and size, so it is only sharded over all workers, which always fits.
            offload = OffloadConfig(parameters=config.policy.offload.reward_model)
            spec = ModelSpec(reward.recipe, config.policy.precision, offload=offload)
            judge = partial(reward.score, self.add("reward", spec, plan_budget(config.policy, None, self._shape)))
        environment = partial(SingleTurn, reward if isinstance(reward, RewardPool) else None)
        player = Player(self._generation, self._plan.renderer, environment, self._plan.engine.max_seq_len)
        return Rollouts(player, policy, seed, judge)

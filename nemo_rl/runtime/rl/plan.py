"""An RL config with its open choices made."""

from dataclasses import dataclass, replace

from nemo_rl.config.run import RunConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.order import Order
from nemo_rl.data.shapes import Shapes
from nemo_rl.data.table import Table
from nemo_rl.data.task import Task
from nemo_rl.environments.catalog import Environments
from nemo_rl.environments.rewards import Rewards
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.origin import identity
from nemo_rl.rollouts.buffer import Stages
from nemo_rl.rollouts.dynamic_sampling import DynamicSampling
from nemo_rl.rollouts.shaping import Shaping
from nemo_rl.runtime.lifecycle.inputs import Inputs
from nemo_rl.runtime.plan.model import ModelPlan, plan_model
from nemo_rl.runtime.plan.placement import Placement, place
from nemo_rl.runtime.plan.sampling import SamplingPlan, plan_sampling, require_below
from nemo_rl.runtime.plan.steps import plan_order, validation_rows
from nemo_rl.runtime.plan.trainer import plan_shape
from nemo_rl.runtime.rl.method import Method

_ROUND = "dynamic_sampling.prompts_per_round"


@dataclass(frozen=True)
class Plan:
    shapes: Placement
    model: ModelPlan
    rollouts: SamplingPlan
    stages: Stages
    val_sampling: Sampling
    tasks: Table[Task]
    val_tasks: Table[Task]
    order: Order
    inputs: Inputs


def make_plan(config: RunConfig, rewards: Rewards, environments: Environments, method: Method) -> Plan:
    method.try_out()
    options, model = config.rl, plan_model(config)
    shapes = place(config, plan_shape(config, model.recipe))
    rollouts, val = plan_sampling(config, model, shapes, environments), options.val_generation
    require_below(f"{config.algorithm}.val_generation.max_new_tokens", val.max_new_tokens, model.max_seq_len)
    limit = val.max_new_tokens or rollouts.sampling.max_new_tokens
    val_sampling = replace(
        rollouts.sampling, max_new_tokens=limit, temperature=val.temperature, top_p=val.top_p, top_k=val.top_k
    )

    rows, val_rows = Loader(config.data, config.data_seed, Shapes.task, model.template).load()
    tasks = rollouts.playable(rows.table, "data.dataset_name")
    val_tasks = rollouts.playable(val_rows.table, "the validation data")
    val_tasks = val_tasks.select(validation_rows(config, len(val_tasks), options.num_prompts_per_step))
    stages, parts = _stages(config, rollouts.sampling, method), rewards.check(tasks, val_tasks)
    stages.choosing.check(parts)
    key = "num_prompts_per_step" if options.prompts_per_round == options.num_prompts_per_step else _ROUND
    order = plan_order(config, tasks, options.prompts_per_round, key)
    contents = {"the training data's hash": rows.fingerprint, "the reward's hash": rewards.fingerprint}
    contents |= _contents(rollouts) | method.contents | model.contents(config)
    inputs = Inputs.of(config, contents, val_rows.fingerprint)
    return Plan(shapes, model, rollouts, stages, val_sampling, tasks, val_tasks, order, inputs)


def _stages(config: RunConfig, sampling: Sampling, method: Method) -> Stages:
    options, fire = config.rl, config.rl.fire
    exploring = replace(sampling, opening=(fire.temperature, fire.top_k)) if fire.enabled else sampling
    return Stages(
        (exploring,) * options.num_generations_per_prompt,
        replace(sampling, temperature=0.0) if method.needs_greedy_rewards else None,
        Shaping(options.shaping, sampling.max_new_tokens),
        DynamicSampling(options.dynamic_sampling, options.num_prompts_per_step, f"{config.algorithm}.dynamic_sampling"),
    )


def _contents(rollouts: SamplingPlan) -> dict[str, str]:
    others = {name: role for name, role in rollouts.cast.items() if name in ("critic", "teacher")}
    contents = {f"the initial {name}": identity(role.spec.recipe.name) for name, role in others.items()}
    if fingerprint := rollouts.environments.fingerprint:
        contents["the environment's hash"] = fingerprint
    return contents

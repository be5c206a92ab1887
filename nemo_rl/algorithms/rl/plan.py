"""An RL config with its open choices made."""

from dataclasses import dataclass, replace

from nemo_rl.algorithms.placement import Placement, place
from nemo_rl.algorithms.preflight import ModelPlan, plan_model, plan_order, plan_shape, validation_rows
from nemo_rl.algorithms.rl.critic import CriticPlan, plan_critic
from nemo_rl.algorithms.sampling import Reward, SamplingPlan, plan_sampling, require_below
from nemo_rl.config.run import RunConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.order import Order
from nemo_rl.data.shapes import Shapes
from nemo_rl.data.table import Table
from nemo_rl.data.task import Task
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.origin import identity


@dataclass(frozen=True)
class Plan:
    shapes: Placement
    model: ModelPlan
    critic: CriticPlan | None
    rollouts: SamplingPlan
    val_sampling: Sampling
    tasks: Table[Task]
    val_tasks: Table[Task]
    order: Order
    contents: dict[str, str]  # what a checkpoint must agree with


def make_plan(config: RunConfig, reward: Reward, *, with_critic: bool) -> Plan:
    options, model = config.rl, plan_model(config)
    shapes = place(config, plan_shape(config, model.recipe))
    critic = plan_critic(config, model, shapes.get("critic", shapes["policy"])) if with_critic else None
    rollouts, val = plan_sampling(config, model, shapes), options.val_generation
    require_below(f"{config.algorithm}.val_generation.max_new_tokens", val.max_new_tokens, model.max_seq_len)
    limit = val.max_new_tokens or rollouts.sampling.max_new_tokens
    val_sampling = replace(
        rollouts.sampling, max_new_tokens=limit, temperature=val.temperature, top_p=val.top_p, top_k=val.top_k
    )

    rows, val_rows = Loader(config.data, config.data_seed, Shapes.task, model.template.tokenizer).load()
    tasks = rollouts.renderer.fitting(rows.table, "data.dataset_name")
    val_tasks = rollouts.renderer.fitting(val_rows.table, "the validation data")
    val_tasks = val_tasks.select(validation_rows(config, len(val_tasks), options.num_prompts_per_step))
    reward.check(tasks)
    reward.check(val_tasks)
    order = plan_order(config, tasks, options.num_prompts_per_step, "num_prompts_per_step")
    contents = {"the training data's hash": rows.fingerprint, "the reward's hash": reward.fingerprint}
    if critic:
        contents["the initial critic"] = identity(critic.spec.recipe.name)
    return Plan(
        shapes, model, critic, rollouts, val_sampling, tasks, val_tasks, order, contents | model.contents(config)
    )

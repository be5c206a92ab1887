"""From a config to a running RL loop: first everything that can be refused, then the workers."""

from dataclasses import replace
from functools import partial
from hashlib import sha256

from nemo_rl.algorithms.advantages import Estimator
from nemo_rl.algorithms.notices import give_notices
from nemo_rl.algorithms.preflight import Plan, make_plan, update_size
from nemo_rl.algorithms.rl import RLLoop
from nemo_rl.algorithms.run import Run, RunResult
from nemo_rl.algorithms.schedule import total_steps
from nemo_rl.algorithms.validation import summary
from nemo_rl.config.run import RunConfig
from nemo_rl.data.tasks import fingerprint, load_tasks
from nemo_rl.distributed.residency import Residency
from nemo_rl.distributed.virtual_cluster import VirtualCluster, open_cluster
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.environments.single_turn import SingleTurn
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.interface import Loss, ModelSpec, OptimizerSpec
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.rollouts.episode import Player
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.tracking.console import Console


def launch(config: RunConfig, estimator: Estimator, loss: Loss) -> RunResult:
    options = config.grpo
    with Console().open() as console, RewardPool(options.env) as rewards:
        tasks, val_tasks = load_tasks(config.data, config.seed)
        rewards.check([*tasks, *val_tasks])
        plan = make_plan(config, tasks, val_tasks)
        contents = {
            "the training data's hash": fingerprint(tasks),
            "the reward's hash": rewards.fingerprint,
            "the chat template's hash": sha256(str(plan.model.tokenizer.chat_template).encode()).hexdigest(),
        }
        with Run.open(config, console, contents, total_steps(options, plan.order.steps_per_epoch)) as run:
            size = update_size(config, plan.shape.world_size, run.resumed)
            updates = options.samples_per_step // size * options.num_epochs_per_step
            give_notices(config, validates=bool(val_tasks), steps=run.total_steps, updates_per_step=updates)
            if run.steps:
                console.say(_headline(config, plan, updates))
                with open_cluster(plan.shape, needs_processes=plan.engine.backend != "builtin") as cluster:
                    policy, reference, generation = _start_models(config, plan, cluster)
                    player = Player(generation, plan.renderer, partial(SingleTurn, rewards), plan.engine.max_seq_len)
                    group_size = options.num_generations_per_prompt
                    rollouts = Rollouts(player, plan.tasks, plan.order, plan.sampling, group_size, config.seed)
                    RLLoop(run, plan, policy, reference, rollouts, estimator, loss, size).train()
            else:
                console.say(
                    "This run has finished. Raise its steps to go on, or set checkpoint.resume=never to redo it."
                )
            result = run.finish()
        console.say(summary(result, plan))
    return result


def _start_models(config: RunConfig, plan: Plan, cluster: VirtualCluster) -> tuple[Policy, Policy | None, Generation]:
    options, residency = config.grpo, Residency()
    # The engines go first, while the devices are empty: vLLM sizes its cache by the memory that is free.
    generation = Generation(cluster.start("generation", EngineWorker, plan.engine), residency)
    workers = cluster.start("policy", PolicyWorker, collective=True)
    frozen = ModelSpec(config.policy.model_name, config.policy.precision, config.generation.temperature)
    optimizer = OptimizerSpec(options.adam_betas, options.adam_eps, options.weight_decay, options.max_grad_norm)
    trained = replace(frozen, optimizer=optimizer, gradient_checkpointing=config.policy.gradient_checkpointing)
    policy = Policy(workers, "policy", trained, plan.budget, residency)
    reference = Policy(workers, "reference", frozen, plan.budget, residency) if options.kl_coeff else None
    return policy, reference, generation


def _headline(config: RunConfig, plan: Plan, updates: int) -> str:
    options, shape = config.grpo, plan.shape
    return (
        f"Training {config.policy.model_name} on {shape.world_size} x {shape.device.type} with the "
        f"{plan.engine.backend} engine: {len(plan.tasks)} prompts, {len(plan.val_tasks)} held out\n"
        f"Each step: {options.num_prompts_per_step} prompts x {options.num_generations_per_prompt} responses, "
        f"{updates} update{'s' * (updates > 1)}"
    )

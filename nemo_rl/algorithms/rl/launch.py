"""From a config to a running RL loop: first everything that can be refused, then the workers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from nemo_rl.algorithms.notices import give_notices, idle_in_sampling
from nemo_rl.algorithms.observing.profiler import check_profile
from nemo_rl.algorithms.planning.fitting import warn_of_memory
from nemo_rl.algorithms.preflight import check_updates, describe_workers, plan_budget, trained_spec, update_size
from nemo_rl.algorithms.result import RunResult, summary
from nemo_rl.algorithms.rl.critic import Critic
from nemo_rl.algorithms.rl.loop import Method, RLLoop
from nemo_rl.algorithms.rl.plan import Plan, make_plan
from nemo_rl.algorithms.rl.validation import best_example
from nemo_rl.algorithms.roles import Roles, open_roles
from nemo_rl.algorithms.run import Run
from nemo_rl.algorithms.sampling import Reward, open_reward
from nemo_rl.algorithms.stopping import Stop
from nemo_rl.config.parallel import DTensorConfig, OffloadConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.patience import Patience
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.rollouts.buffer import Buffer
from nemo_rl.tracking.console import Console

log = logging.getLogger("nemo_rl")


def launch(config: RunConfig, method: Method) -> RunResult:
    with (
        Stop.listen(config.checkpoint.time_limit_minutes) as stop,
        Console(config.logger).open() as console,
        open_reward(config) as reward,
    ):
        plan = make_plan(config, reward, with_critic=method.value_loss is not None)
        with Run.open(config, console, stop, plan.contents) as run:
            size = update_size(config, config.rl.samples_per_step, plan.shapes["policy"].world_size, run.resumed)
            if run.schedule(plan.order.steps_per_epoch):
                _announce(run, plan, method, size)
                run.train(partial(_open_loop, run, plan, method, reward, size))
            result = run.finish()
        console.say(summary(result, *best_example(result, plan), *run.recorder.summary()))
    return result


@contextmanager
def _open_loop(run: Run, plan: Plan, method: Method, reward: Reward, size: int, patience: Patience) -> Iterator[RLLoop]:
    with open_roles(run.config, plan.rollouts, plan.shapes, patience, run.resumed) as roles:
        yield _start(run, plan, method, reward, roles, size)


def _start(run: Run, plan: Plan, method: Method, reward: Reward, roles: Roles, size: int) -> RLLoop:
    config, options = run.config, run.config.rl
    budget = partial(plan_budget, config.policy, options.micro_batch_size)
    frozen = ModelSpec(
        plan.model.recipe, config.policy.precision, config.generation.temperature, layout=config.policy.layout
    )
    policy = roles.add("policy", trained_spec(frozen, config.policy, options), budget(roles.shape("policy")))
    reference = critic = None
    if options.kl_coeff or method.kl_reward:  # with LoRA it is the policy with its adapter off
        spec = replace(frozen, offload=OffloadConfig(parameters=config.policy.offload.reference))
        if "reference" in plan.shapes:  # sharded over all its workers, which always fits
            spec = replace(spec, layout=DTensorConfig())
        model = policy if config.policy.lora.rank else roles.add("reference", spec, budget(roles.shape("reference")))
        reference = partial(model.forward, adapted=False)
    if plan.critic and method.value_loss:
        critic = Critic(roles.add("critic", plan.critic.spec, plan.critic.budget), method.value_loss, config)
    buffer = Buffer(
        roles.rollouts(policy, reward, config.seed, version=run.steps.start - 1),
        plan.tasks,
        plan.order,
        plan.rollouts.sampling,
        options.num_generations_per_prompt,
        options.max_staleness,
        run.total_steps,
    )
    return RLLoop(run, plan, method, policy, reference, critic, buffer, size, roles)


def _announce(run: Run, plan: Plan, method: Method, size: int) -> None:
    config, options, shape, section = run.config, run.config.rl, plan.shapes["policy"], run.config.algorithm
    check_updates(config, size)
    updates = options.samples_per_step // size * options.num_epochs_per_step
    idle = [("with one update per step the ratio is always 1", [f"{section}.clip_ratio"])] * (updates == 1)
    critic = config.ppo.critic
    if plan.critic and critic.num_epochs_per_step == 1 and critic.global_batch_size in (None, options.samples_per_step):
        idle.append(("with one update per step the values have not moved", ["ppo.value_clip_ratio"]))
    check_profile(config, list(plan.shapes.values()), run.steps)
    give_notices(config, shape, *idle, *idle_in_sampling(config, plan.rollouts.engine, plan.shapes))
    warn_of_memory(config, plan.shapes, plan.model.recipe.name)
    if keys := ", ".join(config.generation.reshaping):
        log.warning("train/logprob_error is not logged: with %s the sampler's distribution is another.", keys)
    if options.max_staleness and "generation" not in plan.shapes and config.generation.offload:
        log.warning("The engines pause while the policy trains on their GPUs. generation.cluster gives them their own.")
    if method.first_update > run.total_steps:
        log.warning("ppo.critic_warmup covers all %d steps, so the policy is never trained.", run.total_steps)
    run.console.say(
        f"{plan.rollouts.example(plan.tasks[0])}\n"
        f"Training {config.policy.model_name} on {describe_workers(config, shape)} with the "
        f"{plan.rollouts.engine.backend} engine: {len(plan.tasks)} prompts, {len(plan.val_tasks)} held out\n"
        + "".join(f"Apart from it, {role} has {own}\n" for role, own in plan.shapes.items() if role != "policy")
        + f"Each step: {options.num_prompts_per_step} prompts x {options.num_generations_per_prompt} responses, "
        f"{updates} update{'s' * (updates > 1)}"
    )

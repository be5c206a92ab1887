"""From a config to a running RL loop: first everything that can be refused, then the workers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.environments.rewards import Rewards
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync.reference import ReferenceSync
from nemo_rl.rollouts.buffer import Buffer
from nemo_rl.runtime.lifecycle.result import RunResult, summary
from nemo_rl.runtime.lifecycle.stopping import Stop
from nemo_rl.runtime.lifecycle.supervisor import Run
from nemo_rl.runtime.observing.profiler import check_profile
from nemo_rl.runtime.plan.memory.launching import MemoryPlanner
from nemo_rl.runtime.plan.notices import run_facts, warn_of_unused_options
from nemo_rl.runtime.plan.run_plan import Outliner
from nemo_rl.runtime.plan.sampling import open_environments, open_rewards
from nemo_rl.runtime.plan.steps import check_updates, update_size
from nemo_rl.runtime.plan.trainer import describe_workers
from nemo_rl.runtime.rl.actor import Actor
from nemo_rl.runtime.rl.annotation import Annotator
from nemo_rl.runtime.rl.critic import Critic
from nemo_rl.runtime.rl.loop import RLLoop
from nemo_rl.runtime.rl.method import Method
from nemo_rl.runtime.rl.plan import Plan, make_plan
from nemo_rl.runtime.rl.reference import Reference
from nemo_rl.runtime.rl.validation import best_example
from nemo_rl.runtime.roles import Roles, open_roles
from nemo_rl.tracking.console import Console

log = logging.getLogger("nemo_rl")


def launch(config: RunConfig) -> RunResult:
    method = Method.of(config)
    with (
        Stop.listen(config.checkpoint.time_limit_minutes) as stop,
        Console(config.logger).open() as console,
        open_rewards(config) as rewards,
        open_environments(config) as environments,
    ):
        plan = make_plan(config, rewards, environments, method)
        with Run.open(config, console, stop, plan.inputs) as run:
            size = update_size(config, config.rl.samples_per_step, plan.shapes["policy"].world_size, run.resumed)
            if run.schedule(plan.order.steps_per_epoch, size):
                check_updates(config, size)
                updates = config.rl.samples_per_step // size * config.rl.num_epochs_per_step
                _give_notices(run, plan, method, size)
                console.say(_announcement(config, plan, updates))
                planner = _memory_planner(run, plan, size)
                run.train(partial(_open_loop, run, plan, planner, method, rewards, size))
            result = run.finish()
        console.say(summary(result, *best_example(result, plan) * config.rl.env.has_a_reward, *run.recorder.summary()))
    return result


def _memory_planner(run: Run, plan: Plan, update_size: int) -> MemoryPlanner:
    outline = Outliner().of_run(
        run.config,
        plan.shapes,
        list(plan.rollouts.cast.values()),
        plan.rollouts.engine,
        max_seq_len=plan.model.max_seq_len,
        update_size=update_size,
        held_out=len(plan.val_tasks),
    )
    return MemoryPlanner(outline, run.console.say)


@contextmanager
def _open_loop(
    run: Run, plan: Plan, planner: MemoryPlanner, method: Method, rewards: Rewards, size: int, timeouts: Timeouts
) -> Iterator[RLLoop]:
    config = run.config
    with open_roles(config, plan.rollouts, plan.shapes, planner, timeouts, run.resumed) as roles:
        policy, critic, teacher = roles.start("policy"), None, None
        reference = _start_reference(config, plan, roles, policy) if method.needs_a_reference else None
        if method.value_loss:
            critic = Critic(roles.start("critic"), method.value_loss, config)
        if "teacher" in plan.rollouts.cast:
            policy.compare("teacher_kl", teacher := roles.start("teacher"))
        rollouts = roles.rollouts(policy, rewards, config.seed, version=run.steps.start - 1)
        buffer = Buffer(rollouts, plan.tasks, plan.order, plan.stages, config.max_staleness, run.total_steps)
        annotator = Annotator(method, policy, reference, teacher, critic, not config.generation.reshaping)
        yield RLLoop(run, plan, method, buffer, annotator, Actor(policy, method, size), critic, reference, roles)


def _start_reference(config: RunConfig, plan: Plan, roles: Roles, policy: Policy) -> Reference:
    model = roles.start("reference") if "reference" in plan.rollouts.cast else policy
    policy.compare("kl", model)
    if not (period := _refresh_period(config, plan)):
        return Reference(model, is_the_policy=model is policy)
    bucket_bytes = roles.generation.spec.options.sync_bucket_bytes
    return Reference(model, False, ReferenceSync(policy, model, bucket_bytes), period)


def _refresh_period(config: RunConfig, plan: Plan) -> int | None:
    refresh = config.rl.reference.refresh
    return plan.order.steps_per_epoch if refresh == "epoch" else refresh


def _give_notices(run: Run, plan: Plan, method: Method, size: int) -> None:
    config, options = run.config, run.config.rl
    check_profile(config, list(plan.shapes.values()), run.steps)
    facts = run_facts(
        config,
        plan.shapes,
        engine=plan.rollouts.engine.backend,
        estimator=method.estimator,
        loss=method.loss,
        update_size=size,
        steps_per_epoch=plan.order.steps_per_epoch,
        total_steps=run.total_steps,
    )
    warn_of_unused_options(config, facts)
    if keys := ", ".join(config.generation.reshaping):
        log.warning("train/logprob_error is not logged: with %s the sampler's distribution is another.", keys)
    if options.dynamic_sampling.mode != "none" and not options.max_num_steps:
        log.warning("An epoch counts one round of prompts for each step, so dynamic sampling may see a prompt twice.")
    if method.first_update > run.total_steps:
        log.warning("ppo.critic_warmup covers all %d steps, so the policy is never trained.", run.total_steps)


def _announcement(config: RunConfig, plan: Plan, updates: int) -> str:
    options, shape = config.rl, plan.shapes["policy"]
    return (
        f"{plan.rollouts.example(plan.tasks[0])}\n"
        f"Training {config.policy.model_name} on {describe_workers(config, shape)} with the "
        f"{plan.rollouts.engine.backend} engine: {len(plan.tasks)} prompts, {len(plan.val_tasks)} held out\n"
        + "".join(f"Apart from it, {role} has {own}\n" for role, own in plan.shapes.items() if role != "policy")
        + f"Each step: {options.num_prompts_per_step} prompts x {options.num_generations_per_prompt} responses, "
        f"{updates} update{'s' * (updates > 1)}"
    )

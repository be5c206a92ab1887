"""From a config to the workers of an RL run. Everything that can be refused comes before any worker starts."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from nemo_rl.algorithms.objective import RLObjective
from nemo_rl.config.run import RunConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.origin import identity
from nemo_rl.rollouts.buffer import Stages
from nemo_rl.rollouts.dynamic_sampling import DynamicSampling
from nemo_rl.rollouts.shaping import Shaping
from nemo_rl.runtime.lifecycle.result import RunResult
from nemo_rl.runtime.lifecycle.stepper import Callback, Stepper
from nemo_rl.runtime.lifecycle.supervisor import Supervisor
from nemo_rl.runtime.observing.profiler import check_profile
from nemo_rl.runtime.plan.compiling import with_compiled_layers
from nemo_rl.runtime.plan.hints import check_hints_of_tasks, plan_hints
from nemo_rl.runtime.plan.inputs import Inputs
from nemo_rl.runtime.plan.memory.launching import MemoryPlanner
from nemo_rl.runtime.plan.model import plan_model
from nemo_rl.runtime.plan.notices import facts_of, warn_of_unused_options
from nemo_rl.runtime.plan.planning import make_plan
from nemo_rl.runtime.plan.sampling import open_environments, open_rewards, plan_sampling, require_below, why_no_routes
from nemo_rl.runtime.plan.steps import check_updates, plan_order, rows_in_a_step, update_size, validation_rows
from nemo_rl.runtime.plan.trainer import describe_workers
from nemo_rl.runtime.rl.run import PPORun, RLRun
from nemo_rl.runtime.rl.validation import best_example
from nemo_rl.runtime.rl.workload import RLSetup, RLWorkload
from nemo_rl.runtime.roles import open_roles
from nemo_rl.runtime.rows import RowReader

log = logging.getLogger("nemo_rl")

_USUAL_RESPONSE = 512  # tokens, where the limit is higher


class RLLaunch:
    def __init__(self, config: RunConfig, stack: ExitStack) -> None:
        """Plan the run and read its data. `stack` keeps the reward processes and the environments open."""
        self._config = config
        options = config.rl
        rewards = stack.enter_context(open_rewards(config))
        environments = stack.enter_context(open_environments(config))
        model = plan_model(config)
        self.plan = make_plan(config, model)
        objective = self.plan.objective
        assert isinstance(objective, RLObjective)
        sampling = plan_sampling(config, model, environments)
        val_sampling = _validation_sampling(config, sampling.sampling, model.max_seq_len)

        rows, val_rows = Loader(config.data, config.data_seed, RowParser.task, model.template).load()
        tasks = sampling.playable(rows.table, "data.dataset_name")
        val_tasks = sampling.playable(val_rows.table, "the validation data")
        val_tasks = val_tasks.select(validation_rows(config, len(val_tasks), options.num_prompts_per_step))
        if hints := plan_hints(config, model):
            self.plan = check_hints_of_tasks(hints, self.plan, tasks, sampling.renderer)
            self.plan = check_hints_of_tasks(hints, self.plan, val_tasks, sampling.renderer)
        stages = _stages(config, sampling.sampling, objective, model.max_seq_len)
        group_size = len(stages.samplings) + (1 if stages.greedy else 0)
        environments.check_groups(tasks, group_size, f"{config.algorithm}.num_generations_per_prompt")
        val_key = f"{config.algorithm}.val_generation.num_generations_per_prompt"
        environments.check_groups(val_tasks, options.val_generation.num_generations_per_prompt, val_key)
        trial_metrics = rewards.check(tasks, val_tasks)
        stages.choosing.check(trial_metrics)
        if not options.env.gives_rewards:  # an environment's parts show only when it is played
            objective.require_reward_parts(trial_metrics)
        is_resampled = options.prompts_per_round != options.num_prompts_per_step
        size_key = "dynamic_sampling.prompts_per_round" if is_resampled else "num_prompts_per_step"
        self._setup = RLSetup(
            options=options,
            objective=objective,
            model=model,
            sampling=sampling,
            rewards=rewards,
            stages=stages,
            tasks=tasks,
            order=plan_order(config, tasks, options.prompts_per_round, size_key),
            val_tasks=val_tasks,
            val_sampling=val_sampling,
            trusts_the_sampler=not config.generation.unreplayed,
            hints=hints,
        )

        contents = {"the training data's hash": rows.fingerprint, "the reward's hash": rewards.fingerprint}
        for role in self.plan.roles:
            if role.name in ("critic", "teacher"):
                contents[f"the initial {role.name}"] = identity(role.spec.recipe.name)
        if environments.fingerprint:
            contents["the environment's hash"] = environments.fingerprint
        self.inputs = Inputs.of(
            config, contents | objective.fingerprints | model.contents(config), val_rows.fingerprint
        )

    def schedule(self, supervisor: Supervisor) -> None:
        """Settle the size of an update and the number of steps, now that the checkpoint to resume from is known."""
        workers = self.plan.shapes["policy"].world_size
        self._update_size = update_size(self._config, self._config.rl.samples_per_step, workers, supervisor.resumed)
        supervisor.schedule(self._setup.order.steps_per_epoch, self._update_size)
        plan = replace(self.plan, known_update_size=self._update_size, known_held_out=len(self._setup.val_tasks))
        samples = supervisor.total_steps * self._config.rl.samples_per_step
        plan = with_compiled_layers(plan, samples * min(plan.loads[0].response_length, _USUAL_RESPONSE))
        self._planner = MemoryPlanner(plan, supervisor.console.say)

    def announce(self, supervisor: Supervisor) -> None:
        """Make the last checks, and say what is about to be trained."""
        config = self._config
        options = config.rl
        setup = self._setup
        check_updates(config, self._update_size)
        check_profile(config.profile, list(self.plan.shapes.values()), supervisor.steps)
        prompts = options.num_prompts_per_step
        if options.dynamic_sampling.mode == "none":  # or else a step takes further rounds of prompts
            prompts = rows_in_a_step(config, len(setup.tasks), prompts)
        samples = prompts * options.num_generations_per_prompt
        updates = math.ceil(samples / self._update_size) * options.num_epochs_per_step
        self._give_notices(supervisor.total_steps)
        assert self.plan.engine
        lines = [
            setup.sampling.example(setup.tasks[0]),
            f"Training {self.plan.model_name} on {describe_workers(config, self.plan.shapes['policy'])} with the "
            f"{self.plan.engine.backend} engine: {len(setup.tasks)} prompts, {len(setup.val_tasks)} held out",
            *(f"Apart from it, {role} has {shape}" for role, shape in self.plan.shapes.items() if role != "policy"),
            f"Each step: {prompts} prompts x {options.num_generations_per_prompt} responses, "
            f"{updates} {'update' if updates == 1 else 'updates'}",
        ]
        supervisor.console.say("\n".join(lines))

    @contextmanager
    def start_workers(
        self, supervisor: Supervisor, timeouts: Timeouts, callbacks: Sequence[Callback]
    ) -> Iterator[tuple[RLRun, Stepper]]:
        with open_roles(self._planner, self._setup.sampling, timeouts, supervisor.resumed) as roles:
            workload = RLWorkload(supervisor, self._setup, roles, self._update_size)
            stepper = Stepper(workload, callbacks)
            kind = PPORun if workload.critic else RLRun
            reader = RowReader(self._config.data, self._setup.model, hints=self._setup.hints)
            yield kind(workload, stepper, reader), stepper

    def last_words(self, result: RunResult) -> list[str]:
        """Return the lines that this kind of run adds to the summary."""
        if not self._config.rl.env.has_a_reward:
            return []
        return best_example(result, self._setup.val_tasks, self._setup.sampling.renderer)

    def _give_notices(self, total_steps: int) -> None:
        config = self._config
        options = config.rl
        facts = replace(
            facts_of(self.plan, self._setup.model),
            update_size=self._update_size,
            steps_per_epoch=self._setup.order.steps_per_epoch,
            total_steps=total_steps,
        )
        warn_of_unused_options(config, facts)
        assert self.plan.engine
        if facts.has_experts and options.router_replay and (why := why_no_routes(self.plan.engine, self.plan.shapes)):
            log.warning("The sampler's choices of experts are not replayed: %s.", why)
        if keys := ", ".join(config.generation.unreplayed):
            log.warning("train/logprob_error is not logged: with %s the sampler's distribution is another.", keys)
        if options.dynamic_sampling.mode != "none" and not options.max_num_steps:
            log.warning(
                "An epoch counts one round of prompts for each step, so dynamic sampling may see a prompt twice."
            )
        if self._setup.objective.first_update > total_steps:
            log.warning("ppo.critic_warmup covers all %d steps, so the policy is never trained.", total_steps)


def _validation_sampling(config: RunConfig, training: Sampling, max_seq_len: int) -> Sampling:
    options = config.rl.val_generation
    require_below(f"{config.algorithm}.val_generation.max_new_tokens", options.max_new_tokens, max_seq_len)
    return replace(
        training,
        max_new_tokens=options.max_new_tokens or training.max_new_tokens,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        traced=False,
    )


def _stages(config: RunConfig, sampling: Sampling, objective: RLObjective, max_seq_len: int) -> Stages:
    options = config.rl
    exploring = sampling
    if options.fire.enabled:
        exploring = replace(sampling, first_token=(options.fire.temperature, options.fire.top_k))
    key = f"{config.algorithm}.dynamic_sampling"
    return Stages(
        samplings=(exploring,) * options.num_generations_per_prompt,
        greedy=replace(sampling, temperature=0.0, traced=False) if objective.needs_greedy_rewards else None,
        shaping=Shaping(options.shaping, sampling.max_new_tokens, max_seq_len),
        choosing=DynamicSampling(options.dynamic_sampling, options.num_prompts_per_step, key),
    )

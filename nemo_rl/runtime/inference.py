"""From a config to a model that answers and is not trained, for `eval`, `generate`, `chat` and `serve`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

from nemo_rl.checkpoint.verification import workers_verify_models
from nemo_rl.config.run import RunConfig
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.environments.rewards import Rewards
from nemo_rl.models.hub import pinning
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.runtime.evaluation.inputs import name_of_rows, read_rows
from nemo_rl.runtime.evaluation.responses import Prompts
from nemo_rl.runtime.plan.machine import check_machine
from nemo_rl.runtime.plan.memory.launching import MemoryPlanner
from nemo_rl.runtime.plan.model import ModelPlan, plan_model
from nemo_rl.runtime.plan.planning import make_plan
from nemo_rl.runtime.plan.run_plan import RunPlan
from nemo_rl.runtime.plan.sampling import SamplingPlan, open_environments, open_rewards, plan_sampling
from nemo_rl.runtime.roles import ModelLoader, Roles, open_roles
from nemo_rl.user_code import import_plugins

T = TypeVar("T")


class InferenceLaunch:
    """The plan of such a command, with its rewards and environments. Get one from `launched`."""

    def __init__(self, config: RunConfig, stack: ExitStack, say: Callable[[str], None]) -> None:
        self.config = config
        self.stack = stack  # which stops all that is started for the command
        self.say = say
        stack.enter_context(pinning({}))
        self.rewards: Rewards = stack.enter_context(open_rewards(config))
        self.model: ModelPlan = plan_model(config)
        self.plan: RunPlan = make_plan(config, self.model)
        self.sampling: SamplingPlan = plan_sampling(config, self.model, stack.enter_context(open_environments(config)))
        self._timeouts = Timeouts.of(config.recovery)

    def read_prompts(self) -> Prompts:
        """Read the rows to sample responses for, and check them against the environments and the rewards."""
        rows = read_rows(self.config, self.model.template).table
        prompts = Prompts.prepare(rows, name_of_rows(self.config), self.sampling, self.rewards)
        group_size = self.config.eval.num_tests_per_prompt
        self.sampling.environments.check_groups(prompts.tasks, group_size, "eval.num_tests_per_prompt")
        return prompts

    @contextmanager
    def open_engines(self, rows: int | None) -> Iterator[tuple[Roles, Policy]]:
        """Start the engines and load the policy. Memory is planned for so many `rows`, or with None for any number."""
        planner = MemoryPlanner(replace(self.plan, known_held_out=rows), self.say)
        with open_roles(planner, self.sampling, self._timeouts) as roles:
            yield roles, roles.start("policy")

    @contextmanager
    def open_policy(self, rows: int) -> Iterator[Policy]:
        """Load the policy alone, to score so many `rows`."""
        shape = self.plan.shapes["policy"]
        plan = replace(self.plan, known_held_out=rows, engine=None, shapes={"policy": shape}, roles=self.plan.roles[:1])
        paths = plan.shared_paths(None)
        with open_clusters(shape, plugins=plan.plugins, timeouts=self._timeouts, paths=paths) as (cluster,):
            role = MemoryPlanner(plan, self.say).settle({"policy": cluster}).role("policy")
            workers = cluster.start("policy", PolicyWorker, collective=True)
            yield ModelLoader(workers, Colocation()).load(role)


@contextmanager
def launched(config: RunConfig, say: Callable[[str], None], start: Callable[[InferenceLaunch], T]) -> Iterator[T]:
    """Plan a command, and yield what `start` returns. All that it has put on the launch's stack lasts for the block.

    `start` loads the models. If it finds a checkpoint damaged, it is called again with a plan for the one before.
    """
    import_plugins(config.plugins)
    check_machine(config)

    @workers_verify_models
    def attempt() -> tuple[T, ExitStack]:
        with ExitStack() as stack:
            return start(InferenceLaunch(config, stack, say)), stack.pop_all()

    started, stack = attempt()
    with stack:
        yield started

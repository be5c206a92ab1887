"""A run's environments: which one plays a row, and with which tools."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from hashlib import sha256

from nemo_rl.config.environment import EnvChoice, EnvConfig
from nemo_rl.config.section import is_custom
from nemo_rl.data.cache import cached
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.sources import Source, as_environment_tasks
from nemo_rl.data.task import Task
from nemo_rl.environments.custom import CustomEnvironment
from nemo_rl.environments.harness.interface import Harness
from nemo_rl.environments.interface import Environment
from nemo_rl.environments.layers import TURN_INPUTS, WithCallback, WithTools, WithUser
from nemo_rl.environments.nemo_gym.agent import GymAgent
from nemo_rl.environments.openenv.environment import OpenEnv
from nemo_rl.environments.openenv.server import Server
from nemo_rl.environments.services import Services
from nemo_rl.environments.standard.code import Code
from nemo_rl.environments.standard.judge import Judged
from nemo_rl.environments.standard.math import Math
from nemo_rl.environments.standard.reasoning_gym import ReasoningGym
from nemo_rl.environments.standard.search import Search, SearchWithCode
from nemo_rl.environments.standard.skyrl_gym import SkyRLGym
from nemo_rl.environments.standard.sql import Sql
from nemo_rl.environments.tools.sources import open_tools
from nemo_rl.environments.tools.tool import Tool, from_function
from nemo_rl.environments.verifiers.agent import VerifiersAgent
from nemo_rl.errors import UserError
from nemo_rl.user_code import Custom

STANDARD: dict[str, Callable[[Services], Environment]] = {
    "single_turn": lambda services: Environment(),
    "math": Math,
    "code": Code,
    "sql": Sql,
    "search": Search,
    "search_code": SearchWithCode,
    "judge": Judged,
    "skyrl_gym": SkyRLGym,
    "reasoning_gym": ReasoningGym,
    "openenv": OpenEnv,
}
HARNESSES: dict[str, Callable[[Services], Harness]] = {"verifiers": VerifiersAgent, "nemo_gym": GymAgent}
# What `generated:environment` stands for.
_OWN_TASKS: dict[str, Callable[[Services], Source]] = {
    "openenv": lambda services: services.shared(Server).tasks(),
    "verifiers": lambda services: services.shared(VerifiersAgent).tasks(),
}
# These prepare a task from its row alone. The others also read a database, or start a service for it.
_PREPARED_FROM_THE_ROW = ("single_turn", "math", "code", "search", "search_code", "judge")
AGENT_INPUTS = ("task", "base_url", "api_key", "model")


class _RowCheck(Environment):
    """Stands for a harness while the rows are prepared. It plays no episode."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness

    def prepare(self, task: Task) -> Task:
        self._harness.check(task)
        return task


class _Factory:
    """Makes the environments of one entry of `mix`, or the run's only kind of environment."""

    def __init__(self, choice: EnvChoice, services: Services, key: str) -> None:
        self._services = services
        self._key = key
        self.make: Callable[[], Environment]
        if is_custom(choice.name):
            self.make = partial(CustomEnvironment, services.custom(choice.name, f"{key}.name", choice.kwargs))
        elif choice.name in HARNESSES:
            self.make = partial(_RowCheck, services.shared(HARNESSES[choice.name]))
        else:
            self.make = partial(STANDARD[choice.name], services)
        self._tools = [tool for name in choice.tools for tool in open_tools(name, services, f"{key}.tools")]
        self._prototype = self.make()  # plays no episode; it prepares the rows and lists the tools
        tools = self.tools_of(self._prototype)
        if twice := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise UserError(f"{key}.tools: two tools are named `{twice[0]}`")
        self.schemas = [tool.schema for tool in tools]
        if isinstance(self._prototype, OpenEnv) and self._prototype.server_tools:
            if tools:
                raise UserError(f"{key}.tools: this OpenEnv server has tools of its own, and answers every call")
            self.schemas = self._prototype.server_tools
        self.can_be_cached = choice.name in _PREPARED_FROM_THE_ROW
        if isinstance(self._prototype, CustomEnvironment):  # the user's `prepare` may read or set up anything
            self.can_be_cached = not self._prototype.has_own_prepare

    def tools_of(self, environment: Environment) -> list[Tool]:
        """Return an environment's own tools, and then those that the config adds."""
        built_in = [from_function(function, self._services, f"{self._key}.name") for function in environment.tools]
        return [*built_in, *self._tools]

    def prepare(self, task: Task) -> Task:
        return self._prototype.prepare(replace(task, tools=self.schemas or task.tools))


class Environments:
    """Makes a new environment for each episode of a run. Get one from `Environments.open`."""

    def __init__(self, services: Services) -> None:
        self.services = services
        self.options = options = services.options
        self.key = key = services.key
        self.agent: Custom | Harness | None = self._custom(options.agent, "agent", options.kwargs, AGENT_INPUTS)
        if options.name in HARNESSES:
            self.agent = services.shared(HARNESSES[options.name])
        self._user = self._custom(options.user.function, "user.function", options.user.kwargs, TURN_INPUTS)
        self._on_turn = self._custom(options.on_turn, "on_turn", {}, TURN_INPUTS)
        if options.user.url:
            hello = [{"role": "user", "content": "Hello."}]
            services.background.try_out(services.remote.chat(f"{key}.user", options.user, hello, str))
        self._factories = {
            name: _Factory(choice, services, f"{key}.mix.{name}" if options.mix else key)
            for name, choice in options.choices.items()
        }
        self._tools_warned_of: set[str] = set()
        self.offers_tools = any(factory.schemas for factory in self._factories.values())
        # False if every episode is one response that only the rewards look at.
        self.is_interactive = bool(options.gives_rewards or options.mix or options.tools or options.user.url)

    @classmethod
    @contextmanager
    def open(cls, options: EnvConfig, key: str, plugins: Sequence[str] = ()) -> Iterator["Environments"]:
        """Start all that the `env` section at the config's `key` needs. Raise UserError if something is missing."""
        with ExitStack() as stack:
            services = Services(options, key, plugins, stack)
            environments = cls(services)
            if options.name in _OWN_TASKS:
                stack.enter_context(as_environment_tasks(partial(_OWN_TASKS[options.name], services)))
            yield environments

    @property
    def fingerprint(self) -> str | None:
        """A hash of the user's code and of the tools' schemas, by which a resumed run notices a change."""
        parts: list[object] = [code.fingerprint for code in self.services.code]
        parts += [factory.schemas for factory in self._factories.values()]
        if isinstance(self.agent, Harness):
            parts.append(self.agent.fingerprint)
        return sha256(repr(parts).encode()).hexdigest() if any(parts) else None

    def prepare(self, tasks: DiskList[Task]) -> DiskList[Task]:
        """Return the tasks with their final prompts and tools. Raise UserError for a row that cannot be played."""
        if not self.is_interactive:
            return tasks

        def prepare_all() -> DiskList[Task]:
            return tasks.map(lambda task: self._factories[self.choice(task)].prepare(task))

        if not all(factory.can_be_cached for factory in self._factories.values()):
            return prepare_all()
        options = self.options
        choices = {name: [choice.name, repr(self._factories[name].schemas)] for name, choice in options.choices.items()}
        return cached(tasks, "environments", [options.column, choices, options.judge.prompt], prepare_all)

    def cohort_size(self, tasks: Iterable[Task]) -> int:
        """Return the most episodes that a harness scores against each other for one of these tasks."""
        if not isinstance(self.agent, Harness):
            return 1
        return max(map(self.agent.cohort_size, tasks), default=1)

    def check_groups(self, tasks: DiskList[Task], size: int, key: str) -> None:
        """Refuse groups of `size` episodes, as `key` sets it, if a harness would wait for another number of them."""
        if not isinstance(self.agent, Harness):
            return
        for task in tasks:
            if (needed := self.agent.cohort_size(task)) not in (1, size):
                raise UserError(
                    f"{key}: {size} responses are sampled for {task.location}, and {self.agent.key} scores "
                    f"{needed} against each other"
                )

    def choice(self, task: Task) -> str:
        """Return the name of the task's entry in `mix`, which is empty if there is no mix."""
        column = self.options.column
        if not column:
            return ""
        if column not in task.row:
            raise UserError(f"{self.key}.column: {task.location} has no `{column}`, only: {', '.join(task.row)}")
        value = str(task.row[column])
        if value not in self._factories:
            raise UserError(f"{self.key}.mix has no {value!r} for {task.location}, only: {', '.join(self._factories)}")
        return value

    def make(self, task: Task) -> Environment:
        """Return a new environment for a task, wrapped in the simulated user, the tools and the callback."""
        factory = self._factories[self.choice(task)]
        environment = factory.make()
        tools = {tool.name: tool for tool in factory.tools_of(environment)}
        if self._user or self.options.user.url:
            environment = WithUser(environment, self.services, self._user)
        if tools:
            environment = WithTools(environment, tools, self.options.max_calls_per_turn, self._tools_warned_of)
        if self._on_turn:
            environment = WithCallback(environment, self.services, self._on_turn)
        return environment

    def _custom(self, name: str | None, key: str, options: dict[str, object], inputs: Sequence[str]) -> Custom | None:
        return self.services.custom(name, f"{self.key}.{key}", options, inputs) if name else None

"""What a run's environments share. A service starts when it is first asked for, which is before the run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, TypeVar

from nemo_rl.config.environment import EnvConfig, RewardConfig
from nemo_rl.environments.calling import Background, Caller
from nemo_rl.environments.remote import ServiceClient
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.environments.sandbox import Sandbox, open_sandbox
from nemo_rl.errors import UserError
from nemo_rl.user_code import Custom, UserCode

T = TypeVar("T")


class Services:
    """Connections, the sandbox, reward processes and the like. They are closed when `stack` is."""

    def __init__(self, options: EnvConfig, key: str, plugins: Sequence[str], stack: ExitStack) -> None:
        self.options = options
        self.key = key  # of the `env` section in the config, for messages
        self._plugins = plugins
        self._stack = stack
        self.background = Background(stack)
        self.caller = Caller(options.max_threads, self.background)
        self.code: list[UserCode] = []  # all the user's code that was loaded, for the run's fingerprint
        self._shared: dict[Any, Any] = {}

    @cached_property
    def remote(self) -> ServiceClient:
        """The HTTP client."""
        return ServiceClient(self.options.remote, self.background)

    @cached_property
    def sandbox(self) -> Sandbox:
        """Where the model's code runs."""
        return open_sandbox(self.options.sandbox, f"{self.key}.sandbox", self.remote, self.background)

    def shared(self, make: Callable[["Services"], T]) -> T:
        """Return what `make` builds. It is called only once in a run."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def pool(self, reward: str) -> RewardPool:
        """Start processes that compute a reward function for an environment."""
        limits = self.options.model_dump(include={"reward_timeout", "num_workers"})
        return self._stack.enter_context(RewardPool(RewardConfig(reward=reward, **limits), self._plugins))

    def custom(self, reference: str, key: str, options: dict[str, Any], inputs: Sequence[str] = ()) -> Custom:
        """Load the user's code at the config's `key`, and count it in the run's fingerprint."""
        custom = Custom.read(reference, key, options, inputs)
        self.code.append(custom.code)
        return custom

    def require(self, value: T | None, key: str, purpose: str) -> T:
        """Return the value of a key in the `env` section, or raise UserError if it is not set."""
        if not value:
            raise UserError(f"{self.key}.{key}: this key is required for {purpose}")
        return value

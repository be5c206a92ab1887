"""What a run's environments share. Each part starts when the first of them asks for it, before the run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, TypeVar

from nemo_rl.config.environment import EnvConfig, RewardConfig
from nemo_rl.environments.calling import Background, Caller
from nemo_rl.environments.remote import Remote
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.environments.sandbox import Sandbox, open_sandbox
from nemo_rl.errors import UserError
from nemo_rl.user_code import Custom, UserCode

T = TypeVar("T")


class Services:
    def __init__(self, options: EnvConfig, key: str, plugins: Sequence[str], stack: ExitStack) -> None:
        """`key` is that of the options' section."""
        self.options, self.key, self._plugins, self._stack = options, key, plugins, stack
        self.background = Background(stack)
        self.caller = Caller(options.max_threads, self.background)
        self.code: list[UserCode] = []  # all of the user's, which a resumed run must agree with
        self._shared: dict[Any, Any] = {}

    @cached_property
    def remote(self) -> Remote:
        return Remote(self.options.remote, self.background)

    @cached_property
    def sandbox(self) -> Sandbox:
        return open_sandbox(self.options.sandbox, f"{self.key}.sandbox", self.remote, self.background)

    def shared(self, make: Callable[["Services"], T]) -> T:
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def pool(self, reward: str) -> RewardPool:
        limits = self.options.model_dump(include={"reward_timeout", "num_workers"})
        return self._stack.enter_context(RewardPool(RewardConfig(reward=reward, **limits), self._plugins))

    def custom(self, reference: str, key: str, options: dict[str, Any], inputs: Sequence[str] = ()) -> Custom:
        custom = Custom.read(reference, key, options, inputs)
        self.code.append(custom.code)
        return custom

    def require(self, value: T | None, key: str, purpose: str) -> T:
        if not value:
            raise UserError(f"{self.key}.{key}: this key is required for {purpose}")
        return value

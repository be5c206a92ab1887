"""skyrl-gym's environments, unchanged. Their methods block, so each call gets a thread."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any

from omegaconf import OmegaConf

from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Environment, Transition
from nemo_rl.environments.services import Services
from nemo_rl.errors import ServiceError, UserError
from nemo_rl.extras import how_to_install

_RUN_THE_MODELS_CODE = tuple(f"skyrl_gym.envs.{name}." for name in ("lcb", "searchcode", "rlm"))


class SkyRLGym(Environment):
    """Plays the skyrl-gym environment that the row's `env_class`, or else `skyrl_gym.id`, names."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._key = f"{services.key}.skyrl_gym"
        self._tried: set[str] = set()
        self._inner: Any = None
        try:
            import skyrl_gym
        except ImportError:
            raise UserError(f"{self._key}: skyrl-gym is not installed. {how_to_install('skyrl-gym')}") from None
        self._gym = skyrl_gym
        self._classes = services.shared(_own_classes)

    def prepare(self, task: Task) -> Task:
        name = self._name(task)
        if name not in self._tried:
            self._tried.add(name)
            try:
                self._refuse_if_unsafe(name)
                self._make(task).close()
            except UserError:
                raise
            except Exception as error:
                raise UserError(
                    f"{self._key}: `{name}` fails on {task.location}, with the options in {self._key}.configs.{name}: "
                    f"{type(error).__name__}: {error}"
                ) from error
        return task

    async def reset(self, task: Task) -> list[Message]:
        self._inner = await self._call(self._make, task)
        messages, _ = await self._call(self._inner.init, deepcopy(task.messages))
        return messages

    async def step(self, message: Message) -> Transition:
        result = await self._call(self._inner.step, message["response"])
        metrics = await self._call(self._inner.get_metrics) if result["done"] else {}
        numbers = {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}
        return Transition(float(result["reward"]), result["done"], list(result["observations"] or ()), numbers)

    async def close(self) -> None:
        if self._inner:
            await self._call(self._inner.close)

    def _name(self, task: Task) -> str:
        name = task.row.get("env_class") or self._services.options.skyrl_gym.id
        if not name:
            raise UserError(f"{self._key}.id: this key is required, as {task.location} has no `env_class`")
        return str(name)

    def _refuse_if_unsafe(self, name: str) -> None:
        entry = self._classes.get(name) or self._gym.spec(name).entry_point
        bases = getattr(entry, "__mro__", [entry])
        modules = [base if isinstance(base, str) else base.__module__ for base in bases]
        runs_code = any(module.startswith(_RUN_THE_MODELS_CODE) for module in modules)
        if runs_code and self._services.options.sandbox.backend != "unprotected":
            raise UserError(
                f"{self._key}: `{name}` runs the model's code itself, outside any sandbox. Our code and search_code "
                f"use one. To run it all the same, set {self._services.key}.sandbox.backend=unprotected."
            )

    def _make(self, task: Task) -> Any:
        options = self._services.options
        name = self._name(task)
        extras = {key: value for key, value in deepcopy(task.row).items() if key not in ("prompt", "env_class")}
        config = OmegaConf.create(options.skyrl_gym.configs.get(name, {}))
        make = self._classes.get(name) or partial(self._gym.make, name)
        return make(env_config=config, extras=extras | {"max_turns": options.max_turns})

    async def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return await self._services.caller.call(function, *args)
        except Exception as error:
            raise ServiceError(f"{self._key}: {type(error).__name__}: {error}") from error


def _own_classes(services: Services) -> dict[str, Callable[..., Any]]:
    """Load the environments in `skyrl_gym.classes`."""
    classes = {}
    for name, reference in services.options.skyrl_gym.classes.items():
        key = f"{services.key}.skyrl_gym.classes.{name}"
        classes[name] = services.custom(reference, key, {}, inputs=("env_config", "extras")).function
    return classes

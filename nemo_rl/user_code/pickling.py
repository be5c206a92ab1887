"""Sending a function or class that was given as an object to a reward process or a worker."""

import inspect
import io
import pickle
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nemo_rl.errors import UserError
from nemo_rl.user_code.installed import is_installed_module

_CachedFunction: Any = type(lru_cache(len))


def dumps(function: Any, described_as: str) -> bytes:
    """Pickle a function or class with all that it refers to. `described_as` begins the message of a failure.

    The user's modules are copied as they are now, with any values that a script has set in them. If they hold
    something that cannot be copied, such as a client, the receiver imports them instead.
    """
    with suppress(Exception):  # pickling runs any class's `__reduce__`, which may raise anything
        return _Pickler(copy_modules=True).pickle(function)
    try:
        return _Pickler(copy_modules=False).pickle(function)
    except Exception as error:
        variable = _unpicklable_variable(function)
        culprit = f"its variable `{variable}`" if variable else "something that it refers to"
        raise UserError(
            f"{described_as} runs in another process, and {culprit} cannot be sent there "
            f"({type(error).__name__}: {error}). Create clients, locks and open files inside the function."
        ) from error


def loads(pickled: bytes) -> Any:
    """Return what `dumps` was given."""
    import_folders, content = pickle.loads(pickled)
    sys.path.extend(folder for folder in import_folders if folder not in sys.path)
    return pickle.loads(content)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle copies only what is in `__main__`, and expects the receiver to import all other modules."""

    def __init__(self, *, copy_modules: bool) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._copy_modules = copy_modules
        self._import_folders: set[str] = set()
        self._registrations = ExitStack()

    def pickle(self, value: Any) -> bytes:
        with self._registrations:
            self.dump(value)
        return pickle.dumps((sorted(self._import_folders), self._file.getvalue()))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self._prepare_module(value.__name__)
        elif isinstance(value, FunctionType | type):
            self._prepare_module(value.__module__)
        elif isinstance(value, _CachedFunction) and self._prepare_module(value.__module__):
            # By itself it pickles as a name, which the receiver does not have.
            return _with_cache, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _prepare_module(self, module_name: str) -> bool:
        """Arrange for the receiver to get a copy of a module's contents or to import it. Return true for a copy."""
        module = sys.modules.get(module_name)
        if module is None or module_name == "__main__":
            return True
        if is_installed_module(module_name):
            return False
        if folder := _import_folder(module):
            self._import_folders.add(str(folder))
            if not self._copy_modules:
                return False
        if module_name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        return True


def _with_cache(function: Any, settings: dict[str, Any]) -> Any:
    return lru_cache(**settings)(function)


def _import_folder(module: ModuleType) -> Path | None:
    """Return the folder from which `import` would find a module, or None if it was loaded in some other way."""
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if not file:
        return None
    path = Path(file).absolute()
    if path.name == "__init__.py":
        path = path.parent
    names = tuple(module.__name__.split("."))
    path = path.with_name(path.name.partition(".")[0])
    return path.parents[len(names) - 1] if path.parts[-len(names) :] == names else None


def _unpicklable_variable(function: Any) -> str | None:
    for name, value in _variables_of(function).items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            return name
    return None


def _variables_of(function: Any) -> Mapping[str, Any]:
    if isinstance(function, partial):
        return {**_variables_of(function.func), **function.keywords}
    if inspect.isfunction(function):
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}
    return getattr(getattr(function, "__self__", function), "__dict__", {})

"""A function or class from a user's file, named as `PATH.py:NAME`."""

import ast
import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_rl.errors import ServiceError, UserError
from nemo_rl.user_options import parameters, validated

PACKAGE = "pkg://"  # a path that begins in an installed package


@dataclass(frozen=True)
class UserCode:
    """Read once, so that editing the file during a run cannot change what it computes."""

    name: str
    path: Path
    code: bytes

    @classmethod
    def read(cls, reference: str, key: str) -> "UserCode":
        file, _, name = reference.rpartition(":")
        if not file.endswith(".py") or not name:
            raise UserError(f"{key}: `{reference}` is not of the form PATH.py:NAME.")
        path = _in_a_package(file, key) if file.startswith(PACKAGE) else Path(file).expanduser().absolute()
        try:
            return cls(name, path, path.read_bytes())
        except OSError as error:
            raise UserError(f"{key}: cannot read {path}: {error.strerror}.") from None

    @property
    def fingerprint(self) -> str:
        """A part of ours goes by its name, so that a run resumes under a later release."""
        code = self.path.name.encode() if self._is_ours else self.code
        return hashlib.sha256(self.name.encode() + b"\0" + code).hexdigest()

    def neighbours(self) -> dict[str, bytes]:
        """Return the files beside this one that it imports, and those that they do, by their relative paths."""
        folder = self.path.parent
        found: dict[str, bytes] = {}
        waiting = [] if self._is_ours else [(self.path, self.code)]
        while waiting:
            for path in _imported_files(*waiting.pop(), folder):
                name = str(path.relative_to(folder))
                # In the root of a clone, the library itself is a neighbour.
                if name not in found and path != self.path and not path.is_relative_to(Path(__file__).parent):
                    found[name] = path.read_bytes()
                    waiting.append((path, found[name]))
        return dict(sorted(found.items()))

    @property
    def _is_ours(self) -> bool:
        return self.path.is_relative_to(Path(__file__).parent)

    @property
    def module_name(self) -> str:
        """The same for all parts in one file, which thus share its globals."""
        return f"_user_{hashlib.sha256(bytes(self.path) + self.code).hexdigest()[:12]}"

    def run(self) -> ModuleType:
        # Neighbours can be imported both ways: `import parsing` and `from . import parsing`.
        module = module_from_spec(ModuleSpec(self.module_name, None, is_package=True))
        module.__file__, module.__path__ = str(self.path), [str(self.path.parent)]
        if not self._is_ours:  # whose neighbours would hide other packages
            sys.path.insert(0, str(self.path.parent))
        sys.modules[module.__name__] = module
        try:
            exec(compile(self.code, self.path, "exec"), vars(module))
        except BaseException:
            del sys.modules[module.__name__]
            raise
        return module

    def load(self, *, afresh: bool = True) -> Callable[..., Any]:
        module = self.run() if afresh or self.module_name not in sys.modules else sys.modules[self.module_name]
        if not callable(found := getattr(module, self.name, None)):
            own = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
            raise UserError(f"the file has no such function or class. It has: {', '.join(own) or 'none'}.")
        return found

    def describe(self, error: BaseException) -> str:
        """An error, with the line of this file that it came through."""
        if isinstance(error, UserError):
            return str(error)
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(self.path)]
        return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")

    @contextmanager
    def blamed(self, key: str) -> Iterator[None]:
        try:
            yield
        except ServiceError:
            raise
        except Exception as error:
            raise UserError(f"{key}: `{self.name}` in {self.path} failed: {self.describe(error)}") from error


@dataclass(frozen=True)
class Custom:
    """A user's function or class with its options. It carries its code to the workers."""

    code: UserCode
    key: str  # that names it
    options_key: str
    options: dict[str, Any]
    inputs: tuple[str, ...]  # what it can ask for

    @classmethod
    def read(cls, reference: str, key: str, options: dict[str, Any], inputs: Collection[str] = ()) -> "Custom":
        """Raise UserError unless it loads and takes these options."""
        section, _, last = key.rpartition(".")
        options_key = f"{section}.kwargs" if last in ("name", "function", "agent") else f"{key}_kwargs"
        custom = cls(UserCode.read(reference, key), key, options_key, options, tuple(inputs))
        if hidden := [name for name in options if name in inputs]:
            raise UserError(f"{options_key}.{hidden[0]} would hide the input of that name. Rename it.")
        custom._arguments  # noqa: B018
        return custom

    @cached_property
    def function(self) -> Callable[..., Any]:
        with self.code.blamed(self.key):
            return self.code.load(afresh=False)

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        return validated(self.function, self.options, self.options_key, self.inputs)

    def __call__(self, **inputs: Any) -> Any:
        with self.code.blamed(self.key):
            return self.unblamed(**inputs)

    def unblamed(self, **inputs: Any) -> Any:
        """It gets the inputs that it names."""
        named = {name: inputs[name] for name in parameters(self.function) if name in inputs}
        return self.function(**named, **self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what was loaded, which another process could not import."""
        return Custom, (self.code, self.key, self.options_key, self.options, self.inputs)


def _imported_files(file: Path, code: bytes, root: Path) -> Iterator[Path]:
    """Yield the files under `root` that a module's import statements can stand for."""
    with suppress(SyntaxError, ValueError):  # loading it reports that
        for node in ast.walk(ast.parse(code)):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level = getattr(node, "level", 0)
            start = file.parents[min(level, len(file.parents)) - 1] if level else root
            module = getattr(node, "module", None) or ""
            for alias in node.names:
                parts = [part for part in f"{module}.{alias.name}".split(".") if part]
                for path in (start.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)):
                    files = (path.with_suffix(".py"), path / "__init__.py")
                    yield from (own for own in files if own.is_file() and own.is_relative_to(root))


def _in_a_package(file: str, key: str) -> Path:
    package, _, rest = file.removeprefix(PACKAGE).partition("/")
    spec = find_spec(package) if package.isidentifier() else None
    if not (spec and spec.submodule_search_locations):
        raise UserError(f"{key}: {file} begins with `{package}`, and no such package is installed.")
    return Path(next(iter(spec.submodule_search_locations)), rest)


def import_plugins(plugins: Iterable[str]) -> None:
    """Each is imported once in a process."""
    for plugin in plugins:
        try:
            if not plugin.endswith(".py"):
                import_module(plugin)
            elif (code := UserCode.read(f"{plugin}:plugin", "plugins")).module_name not in sys.modules:
                code.run()
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"plugins: importing {plugin} failed: {type(error).__name__}: {error}") from error


def call_by_name(function: Callable[..., Any], offered: dict[str, Any], given: dict[str, Any], key: str) -> Any:
    """Call with the config's `key`, which is `given`, and with those of the `offered` that the function names."""
    named = {name: offered[name] for name in parameters(function) if name in offered}
    return function(**named | validated(function, given, key, offered))

"""Finding and loading a function or class of the user's."""

import ast
import hashlib
import inspect
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_rl.config import objects
from nemo_rl.errors import ServiceError, UserError
from nemo_rl.user_code import pickling
from nemo_rl.user_code.fingerprint import fingerprint_of
from nemo_rl.user_code.installed import OUR_FOLDER
from nemo_rl.user_options import underlying

PACKAGE = "pkg://"  # begins a path within an installed package


class UserCode(ABC):
    """A function or class of the user's. Pickling this sends the code to another process."""

    name: str
    path: Path  # of the file that defines it

    @staticmethod
    def read(reference: str, key: str) -> "UserCode":
        """Return the code that the config's `key` names, as `PATH.py:NAME` or by a reference to an object."""
        if objects.kind_of(reference) in ("function", "class"):
            return ObjectCode(objects.resolve(reference).value, key)
        return FileCode.from_reference(reference, key)

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash by which a resumed run notices that the code has changed."""

    @abstractmethod
    def neighbours(self) -> dict[str, bytes]:
        """Return the user's other files that the code imports and the fingerprint does not cover."""

    @abstractmethod
    def load(self, *, afresh: bool = True) -> Callable[..., Any]:
        """Return the function or class. With `afresh`, a file is run again, so its globals start anew."""

    def describe(self, error: BaseException) -> str:
        """Describe an error, with the last line of the user's file that it passed through."""
        if isinstance(error, UserError):
            return str(error)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self.path)]
        where = f" (line {lines[-1]})" if lines else ""
        return f"{type(error).__name__}: {error}{where}"

    @contextmanager
    def blamed(self, key: str) -> Iterator[None]:
        """Report an error in the block as a mistake in this code, which the config names at `key`."""
        try:
            yield
        except ServiceError:
            raise
        except Exception as error:
            raise UserError(f"{key}: {self} failed: {self.describe(error)}") from error

    def __str__(self) -> str:
        return f"`{self.name}` in {self.path}"


@dataclass(frozen=True)
class FileCode(UserCode):
    """Code that is named as `PATH.py:NAME`. The file is read once, so editing it does not affect a run under way."""

    name: str
    path: Path
    text: bytes

    @classmethod
    def from_reference(cls, reference: str, key: str) -> "FileCode":
        file, _, name = reference.rpartition(":")
        if not file.endswith(".py") or not name:
            raise UserError(f"{key}: `{reference}` is not of the form PATH.py:NAME.")
        path = _path_in_package(file, key) if file.startswith(PACKAGE) else Path(file).expanduser().absolute()
        try:
            return cls(name, path, path.read_bytes())
        except OSError as error:
            raise UserError(f"{key}: cannot read {path}: {error.strerror}.") from None

    @property
    def fingerprint(self) -> str:
        # A file of this library counts by its name, so that a run resumes under a later release.
        content = self.path.name.encode() if self._is_ours else self.text
        return hashlib.sha256(self.name.encode() + b"\0" + content).hexdigest()

    def neighbours(self) -> dict[str, bytes]:
        """Return the files beside this one that it imports, directly or not, by their relative paths."""
        if self._is_ours:
            return {}
        folder = self.path.parent
        found: dict[str, bytes] = {}
        waiting = [(self.path, self.text)]
        while waiting:
            importer, text = waiting.pop()
            for path in _imported_files(importer, text, folder):
                name = str(path.relative_to(folder))
                # In the root of a clone, the library itself lies beside the file.
                if name not in found and path != self.path and not path.is_relative_to(OUR_FOLDER):
                    found[name] = path.read_bytes()
                    waiting.append((path, found[name]))
        return dict(sorted(found.items()))

    def load(self, *, afresh: bool = True) -> Callable[..., Any]:
        module = self._run() if afresh else self.import_once()
        found = getattr(module, self.name, None)
        if not callable(found):
            defined = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
            raise UserError(f"the file has no such function or class. It has: {', '.join(defined) or 'none'}.")
        return found

    def import_once(self) -> ModuleType:
        """Return the file's module. All parts that come from one file share it, and so its globals."""
        return sys.modules.get(self._module_name) or self._run()

    @property
    def _is_ours(self) -> bool:
        return self.path.is_relative_to(OUR_FOLDER)

    @property
    def _module_name(self) -> str:
        return f"_user_{hashlib.sha256(bytes(self.path) + self.text).hexdigest()[:12]}"

    def _run(self) -> ModuleType:
        # As a package on the path, it can import a neighbour both ways: `import parsing` and `from . import parsing`.
        module = module_from_spec(ModuleSpec(self._module_name, None, is_package=True))
        module.__file__ = str(self.path)
        module.__path__ = [str(self.path.parent)]
        if not self._is_ours:  # our own modules would hide other packages of the same names
            sys.path.insert(0, str(self.path.parent))
        sys.modules[module.__name__] = module
        try:
            exec(compile(self.text, self.path, "exec"), vars(module))
        except BaseException:
            del sys.modules[module.__name__]
            raise
        return module


class ObjectCode(UserCode):
    """Code that was given as an object. This process calls the object itself, and any other process gets a copy."""

    def __init__(self, function: Callable[..., Any], key: str) -> None:
        self.name = objects.name_of(function)
        self.path = _file_of(function)
        self._key = key
        self._function: Callable[..., Any] | None = function
        self._pickled = b""
        self._fingerprint = fingerprint_of(function)  # now, because a call may change what the function holds

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def neighbours(self) -> dict[str, bytes]:
        return {}  # the fingerprint follows the function into the user's other modules

    def load(self, *, afresh: bool = True) -> Callable[..., Any]:
        if self._function is None:
            self._function = pickling.loads(self._pickled)
        return self._function

    def __getstate__(self) -> dict[str, Any]:
        # It stays pickled until `load`, so that a failure to unpickle is reported like any other failure to load.
        pickled = self._pickled or pickling.dumps(self._function, f"{self._key}: {self}")
        return vars(self) | {"_function": None, "_pickled": pickled}


def import_plugins(plugins: Iterable[str]) -> None:
    """Import each of these modules or `.py` files, unless this process has done so already."""
    for plugin in plugins:
        try:
            if plugin.endswith(".py"):
                FileCode.from_reference(f"{plugin}:plugin", "plugins").import_once()
            else:
                import_module(plugin)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"plugins: importing {plugin} failed: {type(error).__name__}: {error}") from error


def _file_of(function: Callable[..., Any]) -> Path:
    """Return the file, or the notebook's cell, in which a function or class is written."""
    inner = inspect.unwrap(underlying(function))
    candidates = vars(inner).values() if isinstance(inner, type) else [inner]
    for candidate in candidates:
        if inspect.isfunction(candidate) and candidate.__code__.co_filename != "<string>":  # as a dataclass writes
            return Path(candidate.__code__.co_filename)
    return Path(getattr(inner, "__module__", None) or "Python")


def _imported_files(importer: Path, text: bytes, root: Path) -> Iterator[Path]:
    """Yield the files under `root` that a module's import statements can stand for."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # loading the file reports that
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)  # the number of dots in `from .. import x`
        start = importer.parents[min(level, len(importer.parents)) - 1] if level else root
        module = getattr(node, "module", None) or ""
        for alias in node.names:
            parts = [part for part in f"{module}.{alias.name}".split(".") if part]
            for length in range(1, len(parts) + 1):
                stem = start.joinpath(*parts[:length])
                for file in (stem.with_suffix(".py"), stem / "__init__.py"):
                    if file.is_file() and file.is_relative_to(root):
                        yield file


def _path_in_package(file: str, key: str) -> Path:
    package, _, rest = file.removeprefix(PACKAGE).partition("/")
    spec = find_spec(package) if package.isidentifier() else None
    if not (spec and spec.submodule_search_locations):
        raise UserError(f"{key}: {file} begins with `{package}`, and no such package is installed.")
    return Path(next(iter(spec.submodule_search_locations)), rest)

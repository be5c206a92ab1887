"""A hash of what a function computes, by which a resumed run notices that the function has changed.

A pickle would not serve: it holds file names, line numbers, random class ids and the order of sets, all of which
differ between two runs of the same notebook.
"""

import copyreg
import dis
import hashlib
import inspect
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import cloudpickle

from nemo_rl.config.credentials import Secrecy, looks_generated, secrecy_of, without_credentials
from nemo_rl.config.objects import is_instance_of, name_of
from nemo_rl.errors import UserError
from nemo_rl.user_code.installed import is_installed_file, is_installed_module

_LOADS_A_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_A_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_LOADS_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_RECORDING_METHODS = ("append", "extend", "add")
_MAX_SETTINGS = 200  # a larger dict is a table of data, whose keys are not searched for credentials


def fingerprint_of(function: Callable[..., Any]) -> str:
    """Return a hash of a function, class or other callable that is the same for the same code in any process.

    It covers the bytecode, the defaults, and the closure's and the global values that the code reads, and follows them
    into the user's other functions, classes and modules. Installed code counts by its name alone. Left out are line
    numbers and comments, credentials, random generators, connections, and lists that the code only appends to.
    """
    try:
        return _Hasher().digest(function).hex()
    except RecursionError:
        raise UserError(f"`{name_of(function)}` refers to values that are nested too deeply to be compared.") from None


class _Hasher:
    def __init__(self) -> None:
        # By id. The value is kept beside its digest, so that no other object can take over the id.
        self._known: dict[int, tuple[Any, bytes]] = {}
        self._is_within_picklable = False

    def digest(self, value: Any) -> bytes:
        if value is None or value is Ellipsis or type(value) in (bool, int, float, complex, str, bytes):
            return _hash([ascii(value).encode()])
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself"  # what a value that contains itself sees
            self._known[id(value)] = value, _hash(self._parts(value))
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterable[bytes]:
        """Return the byte strings that together identify a value."""
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CodeType):
            names = (value.co_names, value.co_varnames, value.co_argcount, value.co_kwonlyargcount)
            return [value.co_code, value.co_exceptiontable, self.digest(value.co_consts), self.digest(names)]
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return [b"module", value.__name__.encode()]
        if isinstance(value, partial):
            return map(self.digest, (value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return map(self.digest, (value.__func__, value.__self__))
        if isinstance(value, property):
            return map(self.digest, (value.fget, value.fset))
        if isinstance(value, cached_property):
            return [self.digest(value.func)]
        if type(value) in (list, tuple):
            return [b"sequence", *map(self.digest, value)]
        if type(value) in (set, frozenset):
            return [b"set", *sorted(map(self.digest, value))]
        if type(value) in (dict, MappingProxyType):
            return self._mapping(value)
        return self._instance(value)

    def _mapping(self, mapping: Mapping[Any, Any]) -> list[bytes]:
        if len(mapping) <= _MAX_SETTINGS:
            mapping = {name: _unless_a_credential(name, value) for name, value in mapping.items()}
        # Sorted, because a dict that was built from a set has another order in every process.
        return [b"dict", *sorted(self.digest(name) + self.digest(value) for name, value in list(mapping.items()))]

    def _function(self, function: FunctionType) -> list[bytes]:
        code = function.__code__
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                cells[name] = cell.cell_contents
        if is_installed_file(code.co_filename):
            # What a library's factory or decorator was given is in the closure.
            return [b"installed", self.digest((function.__module__, code.co_qualname, cells))]

        global_names, recorders = _variables_used(code)
        variables = {name: function.__globals__[name] for name in global_names if name in function.__globals__} | cells
        for name in recorders & variables.keys():
            if isinstance(variables[name], list | set | deque):
                del variables[name]
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        attribute_names = {name for inner in _with_nested(code) for name in inner.co_names}
        from_modules = dict(_module_attributes(variables.values(), attribute_names, set()))
        return [self.digest(part) for part in (code, defaults, variables, from_modules)]

    def _class(self, cls: type) -> list[bytes]:
        if is_installed_module(cls.__module__):
            return [b"installed", self.digest((cls.__module__, cls.__qualname__))]
        # Python keeps its own records in `__module__`, `__firstlineno__`, `_abc_impl` and the like.
        body = {
            name: value
            for name, value in vars(cls).items()
            if inspect.isfunction(value) or not name.startswith(("__", "_abc_"))
        }
        return [self.digest(part) for part in (cls.__name__, cls.__bases__, body)]

    def _instance(self, value: Any) -> list[bytes]:
        cls = self.digest(type(value))
        if _is_left_out(value):
            return [cls]
        if is_instance_of(value, "torch", "Tensor"):
            torch = sys.modules["torch"]
            content = value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return [self.digest(f"{value.dtype} {list(value.shape)}"), hashlib.sha256(content).digest()]
        if is_instance_of(value, "numpy", "ndarray") and not value.dtype.hasobject:
            return [self.digest(f"{value.dtype} {value.shape}"), hashlib.sha256(value.tobytes()).digest()]
        if is_instance_of(value, "transformers", "PreTrainedTokenizerBase"):  # its state has the last call's padding
            return [cls, *map(self.digest, (value.get_vocab(), value.chat_template))]
        if wrapped := _wrapped_function(value):  # by `functools.cache`, `staticmethod` or the like
            return [cls, self.digest(wrapped)]
        if not is_installed_module(type(value).__module__):
            return [cls, self.digest(_state_of(value))]

        # A library's object is a value, such as a pattern or a DataFrame, if it can be pickled. Otherwise it is a
        # client, a lock or a file, whose insides differ from process to process.
        if not self._is_within_picklable and not _can_be_pickled(value):
            return [cls]
        before, self._is_within_picklable = self._is_within_picklable, True
        state = self.digest(_state_of(value))
        self._is_within_picklable = before
        return [cls, state]


def _hash(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.digest()


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions, classes and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _variables_used(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the globals that the code reads, and the variables that it only adds to, as in `seen.append(x)`.

    The second kind are records of its calls. They grow during a run, and cannot affect what it returns.
    """
    global_names = set()
    is_recording: dict[str, list[bool]] = defaultdict(list)
    for inner in _with_nested(code):
        for load, following in pairwise(dis.get_instructions(inner)):
            if load.opname in _LOADS_A_GLOBAL:
                global_names.add(load.argval)
            if load.opname in _LOADS_A_GLOBAL + _LOADS_A_CELL:
                adds = following.opname in _LOADS_AN_ATTRIBUTE and following.argval in _RECORDING_METHODS
                is_recording[load.argval].append(adds)
    return global_names, {name for name, uses in is_recording.items() if all(uses)}


def _module_attributes(values: Iterable[Any], names: set[str], seen: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield what code that mentions these `names` can reach in the user's modules, as in `utils.parsing.clean`."""
    for module in values:
        if isinstance(module, ModuleType) and module.__name__ not in seen and not is_installed_module(module.__name__):
            seen.add(module.__name__)
            attributes = {name: value for name, value in vars(module).items() if name in names}
            yield module.__name__, attributes
            yield from _module_attributes(attributes.values(), names, seen)


def _unless_a_credential(name: Any, value: Any) -> Any:
    """Leave a credential out, so that it can be renewed and cannot be guessed from a checkpoint's hash."""
    if not isinstance(name, str) or not isinstance(value, str):
        return value
    secrecy = secrecy_of(name)
    if secrecy is Secrecy.CREDENTIAL or (secrecy is Secrecy.UNCLEAR and looks_generated(value)):
        return None
    return without_credentials(value)


def _is_left_out(value: Any) -> bool:
    """Whether a value is the state of the process, or the config, which a resumed run compares by its own rules."""
    return (
        value is os.environ
        or is_instance_of(value, "nemo_rl", "RunConfig")
        or is_instance_of(value, "random", "Random")
        or is_instance_of(value, "numpy", "Generator", "RandomState")
        or is_instance_of(value, "torch", "Generator")
    )


def _wrapped_function(value: Any) -> Any:
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if is_installed_module(type(value).__module__):
        return inspect.getattr_static(value, "__wrapped__", None)
    return None


def _state_of(value: Any) -> Any:
    """Return what pickle would rebuild an object from."""
    if isinstance(value, set | frozenset):
        return set(value)
    if isinstance(value, dict):
        return dict(value), getattr(value, "__dict__", None)
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # any class can refuse, with any error
        return getattr(value, "__dict__", None)
    if isinstance(recipe, str):
        return recipe
    return [list(part) if isinstance(part, Iterator) else part for part in recipe[1:]]


def _can_be_pickled(value: Any) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            cloudpickle.dump(value, nowhere)
    except Exception:  # any class can refuse, with any error
        return False
    return True

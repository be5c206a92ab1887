"""A row's unit tests, in the forms of LiveCodeBench, APPS, MBPP and HumanEval."""

import ast
import base64
import io
import json
import pickle
import zlib
from typing import Any, NamedTuple, NoReturn

from nemo_rl.data.task import Task
from nemo_rl.environments.standard.reading import column
from nemo_rl.errors import UserError

_MAX_BYTES = 512 << 20  # of one row's compressed tests, once unpacked

# Programs begin with all that these modules have, which LiveCodeBench takes for granted.
PRELUDE_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random"),
    *("itertools", "functools", "operator", "io", "sys", "json", "typing"),
)


class Piped(NamedTuple):
    """A test that gives the program input, and compares what it prints."""

    stdin: str
    stdout: str


class Called(NamedTuple):
    """A test that calls a function, and compares what it returns."""

    function: str
    arguments: list[Any]
    results: list[Any]  # any of them is right


class Asserted(NamedTuple):
    """A test that is code with assert statements."""

    code: str
    context: str = ""  # runs before the solution
    entry_point: str = ""  # the function under test, where the row names it


Test = Piped | Called | Asserted


def tests_of(task: Task) -> list[Test]:
    """Return a row's tests. Raise UserError if it has none, or they cannot be read."""
    try:
        tests = _read(task)
    except (
        AttributeError,
        LookupError,
        SyntaxError,
        TypeError,
        ValueError,
        pickle.UnpicklingError,
        zlib.error,
    ) as error:
        raise UserError(f"{task.location}: its tests cannot be read: {type(error).__name__}: {error}") from None
    if not tests:
        raise UserError(f"{task.location}: the environment code needs a column `tests`. It has: {', '.join(task.row)}")
    return tests


def _read(task: Task) -> list[Test]:
    if (entry := column(task, "entry_point")) and (check := column(task, "test")):
        return [Asserted(f"{check}\ncheck({entry})", _if_code(column(task, "prompt")), str(entry))]
    parts = [column(task, "public_test_cases"), column(task, "private_test_cases")]
    if any(parts):
        given = [case for part in parts if part for case in _decompress(part)]
    else:
        given = _decode_json(column(task, "tests", "test_list", "input_output") or task.answer or [])
    if isinstance(given, dict):
        return [_from_apps(given.get("fn_name"), *pair) for pair in zip(given["inputs"], given["outputs"], strict=True)]
    setup = column(task, "test_setup_code") or ""
    if isinstance(given, str):
        return [_from_asserts(setup, given)] if "assert" in given else []
    metadata = _decode_json(column(task, "metadata"))
    function = column(task, "fn_name") or (metadata.get("func_name") if isinstance(metadata, dict) else None)
    return [
        _from_asserts(setup, case) if isinstance(case, str) else _from_livecodebench(function, case) for case in given
    ]


def _from_asserts(setup: str, code: str) -> Asserted:
    """Make a test of code, adding calls of its pytest-style functions. Refuse code in which no assert would run."""
    body = ast.parse(code).body
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    tests = [name for name, node in functions.items() if name.startswith("test") and not node.args.args]
    running = [part for node in body if not isinstance(node, ast.FunctionDef | ast.ClassDef) for part in ast.walk(node)]
    called = functions.keys() & {*tests, *(node.id for node in running if isinstance(node, ast.Name))}
    running += [part for name in called for part in ast.walk(functions[name])]
    if not any(isinstance(node, ast.Assert) for node in running):
        raise ValueError(f"no assert statement runs in {code!r:.80}")
    return Asserted("\n".join([setup, code, *(f"{name}()" for name in tests)]))


def _if_code(prompt: Any) -> str:
    """Return the prompt if it is Python code. HumanEval's prompts define helpers that its tests call."""
    try:
        ast.parse(prompt)
    except (SyntaxError, TypeError):
        return ""
    return str(prompt)


def _from_livecodebench(function: str | None, case: dict[str, Any]) -> Test:
    function = function or (case.get("metadata") or {}).get("func_name")
    if not function:
        return Piped(str(case["input"]), str(case["output"]))
    return Called(function, list(map(json.loads, case["input"].splitlines())), [json.loads(case["output"])])


def _from_apps(function: str | None, given: Any, expected: Any) -> Test:
    if not function:
        return Piped(_as_text(given), _as_text(expected))
    if isinstance(given, str):
        return _from_livecodebench(function, {"input": given, "output": expected})
    is_wrapped = isinstance(expected, list) and len(expected) == 1  # as in some of APPS's rows
    return Called(function, given, [expected, *expected] if is_wrapped else [expected])


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _decode_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value


def _decompress(value: Any) -> Any:
    """Return LiveCodeBench's test cases. It stores the private ones as a compressed pickle of their JSON."""
    value = _decode_json(value)
    if not isinstance(value, str):
        return value
    pickled = zlib.decompressobj().decompress(base64.b64decode(value), _MAX_BYTES)
    return json.loads(_TextUnpickler(io.BytesIO(pickled)).load())


class _TextUnpickler(pickle.Unpickler):
    """Loads a pickled string, and refuses anything that could run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("the pickle holds more than text")

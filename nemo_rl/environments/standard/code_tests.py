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
    stdin: str
    stdout: str


class Called(NamedTuple):
    function: str
    arguments: list[Any]
    results: list[Any]  # any of them is right


class Asserted(NamedTuple):
    code: str
    context: str = ""  # runs before the solution
    entry_point: str = ""  # the function under test, where the row names it


Test = Piped | Called | Asserted


def tests_of(task: Task) -> list[Test]:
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
    if parts := [own for name in ("public_test_cases", "private_test_cases") if (own := column(task, name))]:
        given = [case for part in parts for case in _unpacked(part)]
    else:
        given = _parsed(column(task, "tests", "test_list", "input_output") or task.answer or [])
    if isinstance(given, dict):
        return [_of_apps(given.get("fn_name"), *pair) for pair in zip(given["inputs"], given["outputs"], strict=True)]
    setup = column(task, "test_setup_code") or ""
    if isinstance(given, str):
        return [_asserting(setup, given)] if "assert" in given else []
    metadata = _parsed(column(task, "metadata"))
    function = column(task, "fn_name") or (metadata.get("func_name") if isinstance(metadata, dict) else None)
    return [_asserting(setup, case) if isinstance(case, str) else _of_lcb(function, case) for case in given]


def _asserting(setup: str, code: str) -> Asserted:
    """With calls of its pytest-style functions. Any program would pass a test that asserts nothing."""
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
    """HumanEval's prompts define helpers that its tests call."""
    try:
        ast.parse(prompt)
    except (SyntaxError, TypeError):
        return ""
    return str(prompt)


def _of_lcb(function: str | None, case: dict[str, Any]) -> Test:
    if not (function := function or (case.get("metadata") or {}).get("func_name")):
        return Piped(str(case["input"]), str(case["output"]))
    return Called(function, list(map(json.loads, case["input"].splitlines())), [json.loads(case["output"])])


def _of_apps(function: str | None, given: Any, expected: Any) -> Test:
    if not function:
        return Piped(*("\n".join(map(str, own)) if isinstance(own, list) else str(own) for own in (given, expected)))
    if isinstance(given, str):
        return _of_lcb(function, {"input": given, "output": expected})
    is_wrapped = isinstance(expected, list) and len(expected) == 1  # as in some of APPS's rows
    return Called(function, given, [expected, *expected] if is_wrapped else [expected])


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value


def _unpacked(value: Any) -> Any:
    """LiveCodeBench compresses a pickle of the JSON."""
    if not isinstance(value := _parsed(value), str):
        return value
    pickled = zlib.decompressobj().decompress(base64.b64decode(value), _MAX_BYTES)
    return json.loads(_TextUnpickler(io.BytesIO(pickled)).load())


class _TextUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("the pickle holds more than text")

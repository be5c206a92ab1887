"""Telling the model what a row's tests will call, where the prompt does not say."""

import ast
import builtins
import importlib
import re
from collections.abc import Iterator
from functools import cache

from nemo_rl.environments.standard.code_tests import PRELUDE_MODULES, Asserted, Called, Test

_LONGEST_CALL = 200  # characters


def calls_to_show(tests: list[Test], prompt: str) -> list[str]:
    """Return one call of each function that the tests need and the prompt does not name. No result is given away."""
    calls: dict[str, str] = {}
    for test in tests:
        for name, call in _calls(test):
            calls.setdefault(name, call if len(call) <= _LONGEST_CALL else f"{name}(...)")
    return [call for name, call in calls.items() if not _is_named(name, prompt)]


def _calls(test: Test) -> list[tuple[str, str]]:
    """Return the name and the text of each call of the solution in a test."""
    if isinstance(test, Called):
        # Its arguments may be those of a hidden test.
        return [(test.function, f"{test.function}(...)")]
    if not isinstance(test, Asserted):
        return []
    if test.entry_point:
        return [(test.entry_point, f"{test.entry_point}(...)")]

    tree = ast.parse(test.code)
    defined = set(_defined_names(tree))
    known = defined | _provided_names()
    conditions = [node.test for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    assigned = [node.value for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    for expressions in (conditions, assigned):
        if calls := [call for expression in expressions for call in _outermost_calls(expression, known)]:
            return calls
    # The solution has the name of a built-in or a library's function, as MBPP's `sum` and `gcd` do.
    checked = [each.left if isinstance(each, ast.Compare) else each for each in conditions]
    return [call for expression in checked for call in _innermost_calls(expression, defined)]


def _outermost_calls(node: ast.AST, known: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the calls of names that are not `known`."""
    if isinstance(node, ast.Compare):
        # Only the first side that has any, since the other may build the expected result.
        sides = (list(_outermost_calls(side, known)) for side in [node.left, *node.comparators])
        yield from next(filter(None, sides), [])
        return
    if isinstance(node, ast.Call):
        function = node.func
        if isinstance(function, ast.Name) and function.id not in known:
            yield function.id, ast.unparse(node)
            return
        is_method_of_new_object = isinstance(function, ast.Attribute) and isinstance(function.value, ast.Call)
        if is_method_of_new_object and ast.unparse(function).startswith("Solution()."):  # as on LeetCode
            yield ast.unparse(function).rpartition(".")[2], ast.unparse(node)
            return
    for child in ast.iter_child_nodes(node):
        yield from _outermost_calls(child, known)


def _innermost_calls(expression: ast.expr, defined: set[str]) -> list[tuple[str, str]]:
    calls = [
        (node.func.id, ast.unparse(node))
        for node in ast.walk(expression)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id not in defined
    ]
    return calls[-1:]


def _defined_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.alias):
            yield node.asname or node.name


@cache
def _provided_names() -> frozenset[str]:
    """Return the names that every program has without defining them."""
    modules = [builtins, *map(importlib.import_module, PRELUDE_MODULES)]
    return frozenset(name for module in modules for name in getattr(module, "__all__", dir(module)))


def _is_named(name: str, prompt: str) -> bool:
    """Whether the prompt has this name as code. "Write a function to count words" does not name `count`."""
    if name.isalpha() and name.islower():
        return bool(re.search(rf"\b{re.escape(name)}\(|`{re.escape(name)}`", prompt))
    return bool(re.search(rf"\b{re.escape(name)}\b", prompt))

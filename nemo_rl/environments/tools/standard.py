"""The tools that come with the library. Their docstrings are what the policy reads."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from nemo_rl.environments.sandbox import Sandbox
from nemo_rl.environments.tools.tool import ToolError

_MAX_CHARACTERS = 1000
_MAX_BITS = 10_000  # of a power
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS = {name: getattr(math, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "floor", "ceil", "gcd")}
_CONSTANTS = {"pi": math.pi, "e": math.e}


async def calculator(expression: str) -> str:
    """Compute an arithmetic expression, such as (2 + 3) * 4."""
    if len(expression) > _MAX_CHARACTERS:
        raise ToolError(f"an expression has at most {_MAX_CHARACTERS} characters")
    value = _evaluate(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _evaluate(node: ast.expr) -> Any:
    """Compute an expression that has only numbers, operators and the known functions. Nothing else is run."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            a, b = _evaluate(left), _evaluate(right)
            is_integer_power = isinstance(sign, ast.Pow) and isinstance(a, int) and isinstance(b, int)
            if is_integer_power and a.bit_length() * b > _MAX_BITS:
                raise ToolError("the result is too large")
            return _OPERATORS[type(sign)](a, b)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(_evaluate, arguments))
    raise ToolError(f"use only numbers, + - * / // % ** and {', '.join([*_FUNCTIONS, *_CONSTANTS])}")


class Interpreter:
    """Holds the sandbox for the tool `python`."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    async def python(self, code: str) -> str:
        """Run a Python program, and return what it prints. Nothing is kept between calls."""
        status, stdout, stderr = await self._sandbox.run(code)
        if status == "ok":
            return stdout.rstrip() or "The program printed nothing."
        problem = "the program failed" if status == "error" else f"the program reached its limit of {status}"
        raise ToolError(f"{problem}\n{stdout}{stderr}".rstrip())

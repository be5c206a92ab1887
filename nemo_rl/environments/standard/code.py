"""Programs, against unit tests. Expected outputs never enter the sandbox."""

import json
import math
import secrets
from typing import Any

from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Environment, Transition
from nemo_rl.environments.sandbox import Sandbox
from nemo_rl.environments.services import Services
from nemo_rl.environments.standard.code_calls import calls_to_show
from nemo_rl.environments.standard.code_tests import PRELUDE_MODULES, Asserted, Called, Piped, Test, tests_of
from nemo_rl.environments.standard.reading import column, instructed, last_block

# The built-ins come last, or `pow` would be another.
_PRELUDE = "".join(f"from {name} import *\n" for name in [*PRELUDE_MODULES, "builtins"])
_PRELUDE += f"import {', '.join(PRELUDE_MODULES)}\nsys.setrecursionlimit(50000)"
_TOLERANCE = 1e-6  # of a number with a fraction


class Code(Environment):
    """One response, whose last Python block is run against the row's tests."""

    def __init__(self, services: Services) -> None:
        self._sandbox = services.sandbox
        self._options = services.options.code

    def prepare(self, task: Task) -> Task:
        tests = tests_of(task)
        starter = column(task, "starter_code") or ""
        instruction = "Answer with Python code in a ```python block."
        shown = "\n".join([*(message["content"] for message in task.messages), starter])
        if calls := calls_to_show(tests, shown):
            instruction += " The tests call " + " and ".join(f"`{call}`" for call in calls) + "."
        if starter and starter not in task.messages[-1]["content"]:
            instruction += f" Begin it with:\n```python\n{starter}\n```"
        elif isinstance(tests[0], Piped):
            instruction += " It reads standard input and writes to standard output."
        return instructed(task, instruction)

    async def step(self, message: Message) -> Transition:
        code = last_block(message["content"], "python", "python3", "py")
        tests = tests_of(self.task)
        statuses = await self._run_tests(code, tests) if code else []
        passed = statuses.count("passed")
        reward = passed / len(tests) if self._options.partial_credit else float(passed == len(tests))
        metrics = {
            "no_code": float(not code),
            "code_errors": float("error" in statuses),
            "code_limits": float(any(status not in ("passed", "wrong", "error") for status in statuses)),
        }
        return Transition(reward, done=True, metrics=metrics)

    async def _run_tests(self, code: str, tests: list[Test]) -> list[str]:
        statuses = []
        for test in tests:
            statuses.append(await run_test(self._sandbox, code, test))
            if statuses[-1] != "passed" and not self._options.partial_credit:
                break
        return statuses


async def run_test(sandbox: Sandbox, code: str, test: Test) -> str:
    """Run one test, and return `passed`, `wrong`, or the sandbox's status if the program did not end normally."""
    if isinstance(test, Piped):
        status, stdout, _ = await sandbox.run(f"exec({_PRELUDE!r})\nexec({code!r})", test.stdin)
        is_right = _same(_words_by_line(stdout), _words_by_line(test.stdout))
    else:
        mark = secrets.token_hex(16)  # printed after the test, so that a program which exits early passes nothing
        status, stdout, _ = await sandbox.run(_harness(code, test, mark))
        _, found, result = stdout.rpartition(mark)
        is_right = bool(found) and (isinstance(test, Asserted) or _is_among(result, test.results))
    if status != "ok":
        return status
    return "passed" if is_right else "wrong"


def _harness(code: str, test: Asserted | Called, mark: str) -> str:
    """Return a program that runs the solution and a test, and then prints the mark and any result."""
    context = test.context if isinstance(test, Asserted) else ""
    lines = ["import json", "own = {'__name__': 'solution'}"]
    lines += [f"exec({part!r}, own)" for part in (_PRELUDE, context, code)]
    if isinstance(test, Asserted):
        lines.append(f"exec({test.code!r}, own)")
        lines.append(f"print({mark!r})")
    else:
        name = test.function
        lines.append(f"call = getattr(own['Solution'](), {name!r}) if 'Solution' in own else own[{name!r}]")
        lines.append(f"print({mark!r} + json.dumps(call(*json.loads({json.dumps(test.arguments)!r}))))")
    return "\n".join(lines)


def _words_by_line(output: str) -> list[list[Any]]:
    return [list(map(_word, line.split())) for line in output.strip().splitlines()]


def _word(text: str) -> Any:
    """Return a word of output as a float if it has a fraction, so that it is compared with a tolerance."""
    try:
        return float(text) if "." in text else text
    except ValueError:
        return text


def _is_among(result: str, accepted: list[Any]) -> bool:
    try:
        return any(_same(json.loads(result), expected) for expected in accepted)
    except (ValueError, RecursionError):
        return False


def _same(actual: Any, expected: Any) -> bool:
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_same, actual, expected))
    if isinstance(expected, float):
        try:
            return math.isclose(float(actual), expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
        except (OverflowError, TypeError, ValueError):
            return False
    return bool(actual == expected)

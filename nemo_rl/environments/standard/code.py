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
from nemo_rl.environments.standard.code_tests import PRELUDE_MODULES, Asserted, Piped, Test, tests_of
from nemo_rl.environments.standard.reading import column, instructed, last_block

# The built-ins come last, or `pow` would be another.
_PRELUDE = "".join(f"from {name} import *\n" for name in [*PRELUDE_MODULES, "builtins"])
_PRELUDE += f"import {', '.join(PRELUDE_MODULES)}\nsys.setrecursionlimit(50000)"
_TOLERANCE = 1e-6  # of a number with a fraction


class Code(Environment):
    def __init__(self, services: Services) -> None:
        self._sandbox, self._options = services.sandbox, services.options.code

    def prepare(self, task: Task) -> Task:
        tests = tests_of(task)
        starter = column(task, "starter_code") or ""
        wish = "Answer with Python code in a ```python block."
        shown = "\n".join([*(message["content"] for message in task.messages), starter])
        if calls := calls_to_show(tests, shown):
            wish += " The tests call " + " and ".join(f"`{call}`" for call in calls) + "."
        if starter and starter not in task.messages[-1]["content"]:
            wish += f" Begin it with:\n```python\n{starter}\n```"
        elif isinstance(tests[0], Piped):
            wish += " It reads standard input and writes to standard output."
        return instructed(task, wish)

    async def step(self, message: Message) -> Transition:
        code, tests = last_block(message["content"], "python", "python3", "py"), tests_of(self.task)
        passed, statuses = 0, set()
        for test in tests if code else ():
            status = await run_test(self._sandbox, str(code), test)
            passed += status == "passed"
            statuses.add(status)
            if status != "passed" and not self._options.partial_credit:
                break
        reward = passed / len(tests) if self._options.partial_credit else float(passed == len(tests))
        limited = bool(statuses - {"passed", "wrong", "error"})
        metrics = {"no_code": not code, "code_errors": "error" in statuses, "code_limits": limited}
        return Transition(reward, done=True, metrics={name: float(value) for name, value in metrics.items()})


async def run_test(sandbox: Sandbox, code: str, test: Test) -> str:
    """`passed`, `wrong`, or how the program has failed."""
    if isinstance(test, Piped):
        status, stdout, _ = await sandbox.run(f"exec({_PRELUDE!r})\nexec({code!r})", test.stdin)
        is_right = _same_output(stdout, test.stdout)
    else:
        mark = secrets.token_hex(16)  # so that a program which only exits early passes nothing
        status, stdout, _ = await sandbox.run(_harness(code, test, mark))
        _, found, result = stdout.rpartition(mark)
        is_right = bool(found) and (isinstance(test, Asserted) or _is_among(result, test.results))
    return status if status != "ok" else "passed" if is_right else "wrong"


def _harness(code: str, test: Any, mark: str) -> str:
    lines = ["import json", "own = {'__name__': 'solution'}", f"exec({_PRELUDE!r}, own)"]
    lines += [f"exec({part!r}, own)" for part in (test.context if isinstance(test, Asserted) else "", code)]
    if isinstance(test, Asserted):
        return "\n".join([*lines, f"exec({test.code!r}, own)", f"print({mark!r})"])
    name, arguments = test.function, json.dumps(test.arguments)
    lines += [f"call = getattr(own['Solution'](), {name!r}) if 'Solution' in own else own[{name!r}]"]
    return "\n".join([*lines, f"print({mark!r} + json.dumps(call(*json.loads({arguments!r}))))"])


def _same_output(ours: str, theirs: str) -> bool:
    return _same(*([list(map(_word, line.split())) for line in text.strip().splitlines()] for text in (ours, theirs)))


def _word(text: str) -> Any:
    try:
        return float(text) if "." in text else text
    except ValueError:
        return text


def _is_among(result: str, expected: list[Any]) -> bool:
    try:
        return any(_same(json.loads(result), each) for each in expected)
    except (ValueError, RecursionError):
        return False


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(theirs, float):
        try:
            return math.isclose(float(ours), theirs, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
        except (OverflowError, TypeError, ValueError):
            return False
    return bool(ours == theirs)

"""What a rehearsal has found: the checks that passed, those that failed, and what it could not cover."""

import re
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from nemo_rl.config.logger import is_debugging
from nemo_rl.errors import RunError, UserError

# A worker's error ends with Ray's account of it, and a reward's with Python's.
_TRACEBACK = re.compile(r"\n(ray::|Traceback \(most recent call last\)).*", re.DOTALL)
_WIDTH = 116


class Mismatch(RunError):
    """A result of the rehearsal differs from what it is compared with."""


class Abandoned(Exception):
    """A check has failed that the following ones depend on. The checklist has its cause."""


class Failure(NamedTuple):
    check: str
    cause: str
    is_the_users: bool  # a mistake in the config, the data or the user's code


class Checklist:
    """Collects the outcome of each check, and writes them out for the user.

    Attributes:
        passed: The name of each check that held, with what it found.
        failed: The checks that did not hold.
        not_covered: Sentences on what the real job does and the rehearsal did not.
        real_names: The name in the config of each temporary folder that stands for a model, for messages.
    """

    def __init__(self) -> None:
        self.passed: list[tuple[str, str]] = []
        self.failed: list[Failure] = []
        self.not_covered: list[str] = []
        self.real_names: dict[str, str] = {}

    def add_pass(self, check: str, finding: str) -> None:
        self.passed.append((check, finding))

    def add_gap(self, sentence: str) -> None:
        """Record something that the rehearsal does not cover, unless it is listed already."""
        if sentence not in self.not_covered:
            self.not_covered.append(sentence)

    @contextmanager
    def required(self, check: str) -> Iterator[None]:
        """Record an error in the block as the failure of this check, and raise `Abandoned` in its place."""
        try:
            yield
        except Abandoned:
            raise
        except Exception as error:
            self._add_failure(check, error)
            raise Abandoned from error

    def verify(self, check: str, function: Callable[..., str | None], *arguments: Any) -> None:
        """Run a check that no other depends on. `function` returns its finding, or None if it could not decide."""
        try:
            finding = function(*arguments)
        except Exception as error:
            self._add_failure(check, error)
            return
        if finding:
            self.add_pass(check, finding)

    def __str__(self) -> str:
        sections = {
            "Passed": [f"{check}: {finding}" for check, finding in self.passed],
            "Not covered": self.not_covered,
            "Failed": [f"{failure.check}: {failure.cause}" for failure in self.failed],
        }
        lines = []
        for heading, entries in sections.items():
            if entries:
                lines += ["", heading, *map(self._as_item, entries)]
        return "\n".join(lines)

    def _as_item(self, entry: str) -> str:
        lines = []
        for paragraph in entry.splitlines():
            lines += textwrap.wrap(paragraph, _WIDTH, break_long_words=False, break_on_hyphens=False)
        return "  - " + "\n    ".join(lines)

    def _add_failure(self, check: str, error: Exception) -> None:
        if is_debugging():
            traceback.print_exception(error)
        cause = _TRACEBACK.sub("", str(error))
        for folder, name in self.real_names.items():
            cause = cause.replace(folder, name)
        if not isinstance(error, UserError | RunError):
            cause = f"{type(error).__name__}: {cause}\nNEMO_RL_DEBUG=1 shows where."
        self.failed.append(Failure(check, cause, is_the_users=isinstance(error, UserError)))

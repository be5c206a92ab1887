"""What the standard environments find in a row and in a response, and add to a prompt."""

import re
from dataclasses import replace
from typing import Any

from nemo_rl.data.task import Task
from nemo_rl.errors import UserError


def require_answer(task: Task, name: str) -> None:
    if task.answer is None:
        raise UserError(
            f"{task.location}: the environment {name} needs an answer. data.answer_key can name its column among: "
            f"{', '.join(task.row)}"
        )


def column(task: Task, *names: str) -> Any:
    """The first of these that has a value, in any letter case."""
    row = {key.lower(): value for key, value in task.row.items()}
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def instructed(task: Task, after: str, before: str = "") -> Task:
    """With text around what the user said last."""
    *earlier, last = task.messages
    content = "\n\n".join(filter(None, [before, last["content"], after]))
    return replace(task, messages=[*earlier, last | {"content": content}])


def between(text: str, tag: str) -> str | None:
    """Within the last pair of these tags."""
    before, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside.strip() if opened and closed else None


def last_block(text: str, *languages: str) -> str | None:
    """The last fenced block that is in one of these languages, or else in none."""
    pieces = re.split(r"```[ \t]*([\w+]*)", text)
    blocks = list(zip(pieces[1::4], pieces[2:-1:4], strict=False))
    own = [code for language, code in blocks if language.lower() in languages] or [c for n, c in blocks if not n]
    return own[-1].strip("\r\n") if own else None

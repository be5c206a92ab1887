"""What the standard environments find in a row and in a response, and add to a prompt."""

import re
from dataclasses import replace
from typing import Any

from nemo_rl.data.task import Task
from nemo_rl.errors import UserError


def require_answer(task: Task, name: str) -> None:
    """Raise UserError if the task has no answer, which the environment of this `name` needs."""
    if task.answer is None:
        raise UserError(
            f"{task.location}: the environment {name} needs an answer. data.answer_key can name its column among: "
            f"{', '.join(task.row)}"
        )


def column(task: Task, *names: str) -> Any:
    """Return the value of the first of these columns that has one. Letter case is ignored."""
    row = {key.lower(): value for key, value in task.row.items()}
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def instructed(task: Task, after: str, before: str = "") -> Task:
    """Return the task with text added after, and before, its last message."""
    *earlier, last = task.messages
    content = "\n\n".join(filter(None, [before, last["content"], after]))
    return replace(task, messages=[*earlier, last | {"content": content}])


def between(text: str, tag: str) -> str | None:
    """Return the text within the last `<tag>...</tag>`, or None."""
    before, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside.strip() if opened and closed else None


def last_block(text: str, *languages: str) -> str | None:
    """Return the last fenced code block in one of these languages, or else the last one that names none."""
    pieces = re.split(r"```[ \t]*([\w+]*)", text)
    # The pieces repeat as: text before, language, code, and the empty language of the closing fence.
    blocks = list(zip(pieces[1::4], pieces[2:-1:4], strict=False))
    labelled = [code for language, code in blocks if language.lower() in languages]
    unlabelled = [code for language, code in blocks if not language]
    candidates = labelled or unlabelled
    return candidates[-1].strip("\r\n") if candidates else None

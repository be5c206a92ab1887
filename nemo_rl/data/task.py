"""One problem for the policy to solve."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Task:
    messages: list[Message]
    answer: Any = None
    row: dict[str, Any] = field(default_factory=dict)  # every column, as written
    dataset: str = ""  # a short name, for a figure per data set
    location: str = ""  # such as "train.jsonl, line 3", for messages

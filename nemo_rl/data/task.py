"""What a row becomes: a problem for the policy to solve, or an example for it to learn from."""

from dataclasses import dataclass, field
from typing import Any

from nemo_rl.data.media import without_markers

Message = dict[str, Any]
Tool = dict[str, Any]


@dataclass(frozen=True)
class Task:
    messages: list[Message]
    answer: Any = None
    row: dict[str, Any] = field(default_factory=dict)  # every column, as written
    dataset: str = ""  # a short name, for a figure per data set
    location: str = ""  # such as "train.jsonl, line 3", for messages
    tools: list[Tool] | None = None

    @property
    def question(self) -> str | None:
        """What the user said last."""
        text = next((message["content"] for message in reversed(self.messages) if message["role"] == "user"), None)
        return text and without_markers("".join(p.get("text", "") for p in text) if isinstance(text, list) else text)

    @property
    def content(self) -> Any:
        """All that a run can learn from."""
        return [self.messages, self.answer, self.row]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    start: int = 0  # assistant turns before this message are context
    tools: list[Tool] | None = None

    @property
    def turns(self) -> list[int]:
        """The messages to train on. OpenAI's files give those to skip a `weight` of 0."""
        later = list(enumerate(self.messages))[self.start :]
        return [index for index, message in later if message["role"] == "assistant" and message.get("weight") != 0]


@dataclass(frozen=True)
class Text:
    context: str
    continuation: str


@dataclass(frozen=True)
class Example:
    sides: tuple[Chat | Text, ...]  # a demonstration, or the chosen and the rejected of a pair
    row: dict[str, Any] = field(default_factory=dict)
    dataset: str = ""
    location: str = ""

    @property
    def content(self) -> Any:
        return [vars(side) for side in self.sides]

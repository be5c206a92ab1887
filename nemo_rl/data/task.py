"""What a row becomes: a problem for the policy to solve, or an example for it to learn from."""

from dataclasses import dataclass, field
from typing import Any

from nemo_rl.data.media import without_markers

Message = dict[str, Any]
Tool = dict[str, Any]

# The keys by which OpenAI, ms-swift, slime, XTuner, Axolotl and others say whether a turn is trained.
_WEIGHT_KEYS = frozenset(
    ["weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "train", "training", "trainable"]
)
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def turn_weight(message: Message) -> float:
    """Return the weight that a row gives a turn: 0 if it must not be trained, and 1 if the row does not say."""
    weight = 1.0
    for key, value in message.items():
        name = key.lower()
        if name not in _WEIGHT_KEYS and name != "masked":
            continue
        word = str(value).strip().lower()
        if word in ("", "nan"):  # as pandas saves a missing value
            continue
        try:
            number = _TRUTH[word] if word in _TRUTH else float(word)
        except ValueError:
            raise ValueError(f"a message's `{key}` must be true, false or a number, not {value!r:.60}") from None
        weight *= float(not number) if name == "masked" else number  # torchtune's key says the opposite
    return weight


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
        """The positions of the messages to train on."""
        later = list(enumerate(self.messages))[self.start :]
        return [index for index, message in later if message["role"] == "assistant" and turn_weight(message) > 0]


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

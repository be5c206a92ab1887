"""What a row becomes: a problem for the policy to solve, or an example for it to learn from."""

from dataclasses import dataclass, field
from typing import Any

from nemo_rl.data.media import without_markers

Message = dict[str, Any]  # a chat message in OpenAI's form, with `role` and `content`
Tool = dict[str, Any]  # a tool's JSON schema in OpenAI's form

# The keys by which OpenAI, ms-swift, slime, XTuner, Axolotl and others say whether a turn is trained.
_WEIGHT_KEYS = frozenset(
    ["weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "train", "training", "trainable"]
)
_WEIGHT_OF_WORD = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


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
            number = _WEIGHT_OF_WORD[word] if word in _WEIGHT_OF_WORD else float(word)
        except ValueError:
            raise ValueError(f"a message's `{key}` must be true, false or a number, not {value!r:.60}") from None
        if name == "masked":  # torchtune's key says the opposite
            number = 0.0 if number else 1.0
        weight *= number
    return weight


@dataclass(frozen=True)
class Task:
    """A problem for the policy to solve: one row of an RL or evaluation data set.

    A reward, a tool, an environment or an agent gets it by having a parameter named `task`.

    Attributes:
        messages: The prompt, as a chat.
        answer: The reference answer, or None if the row has none.
        row: Every column of the row, as it was written.
        dataset: A short name of the data set, under which its metrics are reported.
        location: Where the row is, such as "train.jsonl, line 3", for error messages.
        tools: The tools that the row offers the policy, if any.
        variables: The row's own variables for the chat template, if any, from its column `chat_template_kwargs`.

    Example:
        def reward(response, task):
            return float(task.row["city"] in response)

        task = Task([{"role": "user", "content": "Where is the Louvre?"}], row={"city": "Paris"})
        reward("It is in Paris.", task)  # 1.0
    """

    messages: list[Message]
    answer: Any = None
    row: dict[str, Any] = field(default_factory=dict)
    dataset: str = ""
    location: str = ""
    tools: list[Tool] | None = None
    variables: dict[str, Any] | None = None

    @property
    def question(self) -> str | None:
        """The text of the last user message, with `<image>` or `<video>` for its media. None if there is none."""
        for message in reversed(self.messages):
            if message["role"] != "user":
                continue
            content = message["content"]
            if not content:
                return content
            if isinstance(content, list):
                content = "".join(part.get("text", "") for part in content)
            return without_markers(content)
        return None

    @property
    def content(self) -> Any:
        """All of the task that can affect a run, from which the data's fingerprint is computed."""
        content = [self.messages, self.answer, self.row]
        return [*content, self.variables] if self.variables else content


@dataclass(frozen=True)
class Chat:
    """A conversation whose assistant turns are trained."""

    messages: list[Message]
    start: int = 0  # assistant turns before this message are context
    tools: list[Tool] | None = None
    variables: dict[str, Any] | None = None  # for the chat template, as in a `Task`

    @property
    def turns(self) -> list[int]:
        """The positions of the messages to train on."""
        positions = []
        for position, message in enumerate(self.messages[self.start :], self.start):
            if message["role"] == "assistant" and turn_weight(message) > 0:
                positions.append(position)
        return positions


@dataclass(frozen=True)
class Text:
    """A plain text of which only the continuation is trained. No chat template is applied."""

    context: str
    continuation: str


@dataclass(frozen=True)
class Example:
    """One row of a supervised data set: a demonstration, a pair of a chosen and a rejected response, or one of those.

    `row`, `dataset` and `location` are as in a `Task`.
    """

    alternatives: tuple[Chat | Text, ...]  # the demonstration alone, or the chosen and then the rejected
    row: dict[str, Any] = field(default_factory=dict)
    dataset: str = ""
    location: str = ""
    is_rejected: bool = False  # of a lone response that is marked as a bad one

    @property
    def content(self) -> Any:
        """All of the example that can affect a run, from which the data's fingerprint is computed."""
        alternatives = [dict(vars(alternative)) for alternative in self.alternatives]
        for alternative in alternatives:
            if not alternative.get("variables"):  # so that rows without any have the fingerprint that checkpoints hold
                alternative.pop("variables", None)
        return ["rejected", *alternatives] if self.is_rejected else alternatives

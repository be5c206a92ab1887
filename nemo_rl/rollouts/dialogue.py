"""From a growing chat to each turn's tokens, without tokenising again what the policy has sampled."""

import json
from dataclasses import dataclass, field
from itertools import pairwise

from nemo_rl.config.environment import EpisodeConfig
from nemo_rl.data.prompts import Renderer
from nemo_rl.data.reasoning import split_reasoning
from nemo_rl.data.task import Message, Tool
from nemo_rl.data.template_variables import Variables
from nemo_rl.data.tool_calls import CallFormat
from nemo_rl.rollouts.reply import Reply

_PLACEHOLDER = "\N{SNOWMAN}\N{COMET}reply\N{COMET}\N{SNOWMAN}"


@dataclass(frozen=True)
class Context:
    """A text and its tokens. At each joint, so many characters are exactly so many tokens."""

    text: str = ""
    tokens: tuple[int, ...] = ()
    joints: tuple[tuple[int, int], ...] = ()

    def then(self, text: str, tokens: list[int]) -> "Context":
        joint = len(self.text) + len(text), len(self.tokens) + len(tokens)
        return Context(self.text + text, (*self.tokens, *tokens), (*self.joints, joint))

    def shared_with(self, text: str) -> "Context":
        """Up to the last joint that the text reaches unchanged."""
        for index, (characters, tokens) in reversed(list(enumerate(self.joints))):
            if text.startswith(self.text[:characters]):
                return Context(self.text[:characters], self.tokens[:tokens], self.joints[: index + 1])
        return Context()


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    tools: list[Tool] | None
    context: Context
    variables: Variables = field(default_factory=dict)  # that the template was given

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools or ()]


class Dialogue:
    """The template writes the whole chat for each turn. Where that text begins with what the engine has seen and
    sampled, those very tokens stand for it, and only the rest is tokenised."""

    def __init__(self, renderer: Renderer, calls: CallFormat, options: EpisodeConfig) -> None:
        self._renderer, self._template, self._calls, self._options = renderer, renderer.template, calls, options
        self._branches: list[Context] = []  # each ends with a sampled turn
        self._sampled: dict[str, tuple[str, Message]] = {}  # a turn's text and message, by how it comes back
        self._last = 0, ""  # the newest turn's position in the chat, and the text before it
        self._last_variables: Variables = {}

    def opening(self, messages: list[Message], tools: list[Tool] | None) -> Prompt:
        """A task's prompt, within the limit of its length. Its text is written only if a second turn needs it."""
        return Prompt(messages, tools, Context("", self._renderer.prompt(messages, tools)))

    def prompt(self, messages: list[Message], tools: list[Tool] | None, variables: Variables | None = None) -> Prompt:
        variables = variables or {}
        text = self._text(messages, tools, variables)
        known = max((b.shared_with(text) for b in self._branches), key=lambda c: len(c.text), default=Context())
        rest = text[len(known.text) :]
        return Prompt(messages, tools, known.then(rest, self._template.encode_after(known.text, rest)), variables)

    def message(self, prompt: Prompt, reply: Reply) -> Message:
        """A turn as an environment or a client gets it."""
        spoken = reply.spoken
        plain = {"role": "assistant", "content": self._renderer.text(spoken)}
        if not (prompt.tools and self._calls.is_known):
            return plain
        texts = (self._renderer.text(tokens, special_tokens=True) for tokens in (spoken, prompt.context.tokens))
        message = self._calls.read(next(texts), next(texts), prompt.tools, len(prompt.messages))
        return message if message.get("tool_calls") or "malformed" in message else plain

    def remember(self, prompt: Prompt, reply: Reply, message: Message) -> None:
        """So that a later prompt can go on from this turn."""
        context, spoken = prompt.context, reply.spoken
        if not context.joints:
            written = self._written(prompt.messages, prompt.tools, prompt.variables)
            context = Context().then(written, list(context.tokens))
        text, ending = self._renderer.text(spoken, special_tokens=True), reply.tokens[len(spoken) :]
        context = context.then(text, spoken)
        if ending:
            context = context.then(self._renderer.text(ending, special_tokens=True), ending)
        elif not self._options.close_stopped_turns:
            context = context.then(self._template.stop_text, [])
        self._branches = [b for b in self._branches if context.tokens[: len(b.tokens)] != b.tokens] + [context]
        self._sampled[_identity(len(prompt.messages), message)] = text, message
        self._last = len(prompt.messages), prompt.context.text or context.text[: context.joints[0][0]]
        self._last_variables = prompt.variables

    def at_once(self, prompt: Prompt) -> tuple[int, ...]:
        """The whole chat as the template writes it, tokenised in one piece."""
        return tuple(self._template.encode([self._written(prompt.messages, prompt.tools, prompt.variables)])[0])

    def _text(self, messages: list[Message], tools: list[Tool] | None, variables: Variables) -> str:
        # Other variables may change any part of the text, so nothing can be appended to the last.
        if self._options.turn_format == "chat" or not self._branches or variables != self._last_variables:
            return self._written(messages, tools, variables)
        position, before = self._last
        if position >= len(messages) or not (turn := self._sampled.get(_identity(position, messages[position]))):
            return self._written(messages, tools, variables)  # an agent has begun another chat
        later = messages[position + 1 :]
        if self._options.turn_format == "continued":
            return before + turn[0] + "".join(map(_as_plain_text, later))
        hidden = [*messages[:position], {"role": "assistant", "content": _PLACEHOLDER}, *later]
        return before + turn[0] + self._written(hidden, tools, variables).partition(_PLACEHOLDER)[2]

    def _written(self, messages: list[Message], tools: list[Tool] | None, variables: Variables) -> str:
        chat = [self._as_sampled(position, message) for position, message in enumerate(messages)]
        if any(m["role"] == "tool" for m in chat) and not self._calls.keeps_written_calls:
            for position, (before, message) in enumerate(pairwise(chat), 1):
                if message["role"] == "tool" and before["role"] == "assistant" and not before.get("tool_calls"):
                    chat[position] = message | {"role": "user"}  # such a template refuses a result without a call
        return self._template.render(chat, tools, cue=True, variables=variables)

    def _as_sampled(self, position: int, message: Message) -> Message:
        if message["role"] != "assistant" or not (turn := self._sampled.get(_identity(position, message))):
            return message
        text, parsed = turn
        is_structured = parsed.get("tool_calls") and not self._calls.keeps_written_calls
        return parsed if is_structured else {"role": "assistant", "content": text}


def _identity(position: int, message: Message) -> str:
    """What is left of a turn after a client has had it. Some space its reasoning anew, or move it to another key."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    reasoning, answer = split_reasoning(message["content"])
    reasoning = reasoning or str(message.get("reasoning_content", "")).strip()
    return json.dumps([position, message["role"], reasoning, answer, functions], sort_keys=True, default=str)


def _as_plain_text(message: Message) -> str:
    content = message["content"]
    return f"\n<tool_response>\n{content}\n</tool_response>\n" if message["role"] == "tool" else content

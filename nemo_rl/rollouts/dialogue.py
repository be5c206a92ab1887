"""From a growing chat to each turn's tokens, without tokenising again what the policy has sampled."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from nemo_rl.config.environment import EpisodeConfig
from nemo_rl.data.chat.reasoning import reasoning_of
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.chat.shims import features_of
from nemo_rl.data.chat.variables import Variables
from nemo_rl.data.prompts import Renderer
from nemo_rl.data.task import Message, Tool
from nemo_rl.rollouts.reply import Reply

_PLACEHOLDER = "Qzplaceholder"
_CUE_TOKENS = 64  # at the end of a prompt, among which a generation prompt may have opened the reasoning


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


class _SampledTurn(NamedTuple):
    message: Message  # as an environment gets it
    for_history: Message  # as the template gets it


class Dialogue:
    """The prompts and replies of one episode.

    The template writes the whole chat for each turn. Where that text begins with what the engine has seen and sampled,
    those very tokens stand for it, and only the rest is tokenised.
    """

    def __init__(self, renderer: Renderer, replies: ReplyReader, options: EpisodeConfig) -> None:
        self._renderer = renderer
        self._template = renderer.template
        self._replies = replies
        self._options = options
        self._branches: list[Context] = []  # each ends with a sampled turn
        self._sampled: dict[str, _SampledTurn] = {}  # by how it comes back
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

    def message(self, prompt: Prompt, reply: Reply, text: str | None = None) -> Message:
        """Read a reply, or this part of its text, into its reasoning, content and calls. `response` has the text."""
        text = self._template.decode(reply.spoken) if text is None else text
        return self._replies.read(text, self._cue(prompt), prompt.tools, len(prompt.messages)) | {"response": text}

    def remember(self, prompt: Prompt, reply: Reply, *forms: Message) -> None:
        """Keep a turn, so that a later prompt can go on from it. It may come back in any of these forms."""
        context, message = prompt.context, self.message(prompt, reply)
        if not context.joints:
            written = self._written(prompt.messages, prompt.tools, prompt.variables)
            context = Context().then(written, list(context.tokens))
        before = context.text
        context = context.then(message["response"], reply.spoken)
        if ending := reply.tokens[len(reply.spoken) :]:
            context = context.then(self._template.decode(ending), ending)
        elif not self._options.close_stopped_turns:
            context = context.then(self._template.stop_text, [])
        self._branches = [b for b in self._branches if context.tokens[: len(b.tokens)] != b.tokens] + [context]
        turn = _SampledTurn(message, self._replies.for_history(message, self._cue(prompt)))
        for form in forms:
            self._sampled[self._identity(len(prompt.messages), form)] = turn
        self._last = len(prompt.messages), before
        self._last_variables = prompt.variables

    def as_sampled(self, messages: list[Message]) -> list[Message]:
        """Return a client's chat with each of the policy's own turns as it was read when it was sampled."""
        turns = (self._turn_at(position, message) for position, message in enumerate(messages))
        return [turn.message if turn else message for turn, message in zip(turns, messages, strict=True)]

    def at_once(self, prompt: Prompt) -> tuple[int, ...]:
        """The whole chat as the template writes it, tokenised in one piece."""
        return tuple(self._template.encode([self._written(prompt.messages, prompt.tools, prompt.variables)])[0])

    def _cue(self, prompt: Prompt) -> str:
        return self._template.decode(prompt.context.tokens[-_CUE_TOKENS:])

    def _text(self, messages: list[Message], tools: list[Tool] | None, variables: Variables) -> str:
        # Other variables may change any part of the text, so nothing can be appended to the last.
        if self._options.turn_format == "chat" or not self._branches or variables != self._last_variables:
            return self._written(messages, tools, variables)
        position, before = self._last
        if position >= len(messages) or not (turn := self._turn_at(position, messages[position])):
            return self._written(messages, tools, variables)  # an agent has begun another chat
        so_far, later = before + turn.message["response"], messages[position + 1 :]
        if self._options.turn_format == "continued":
            return so_far + "".join(map(_as_plain_text, later))
        hidden = [*messages[:position], _as_a_placeholder(turn.for_history), *later]
        rest = self._written(hidden, tools, variables).rpartition(_PLACEHOLDER)[2]
        if "tool_calls" in turn.for_history:  # the policy has closed its call itself
            ends = [rest.index(end) for end in self._template.end_texts if end in rest]
            rest = rest[min(ends, default=0) :]
        return so_far + rest

    def _written(self, messages: list[Message], tools: list[Tool] | None, variables: Variables) -> str:
        chat = []
        for position, message in enumerate(messages):
            turn = self._turn_at(position, message)
            chat.append(turn.for_history if turn else self._template.structured(message, tools))
        if any(message["role"] == "tool" for message in chat) and not self._replies.keeps_written_calls:
            for position, (before, message) in enumerate(pairwise(chat), 1):
                if message["role"] == "tool" and before["role"] == "assistant" and not before.get("tool_calls"):
                    chat[position] = {"role": "user", "content": message["content"]}  # a result needs a call there
        self._template.used_features |= features_of(chat, tools)
        return self._template.render(chat, tools, generation_prompt=True, variables=variables)

    def _turn_at(self, position: int, message: Message) -> _SampledTurn | None:
        if message["role"] != "assistant" or not self._sampled:
            return None
        return self._sampled.get(self._identity(position, message))

    def _identity(self, position: int, message: Message) -> str:
        """What is left of a turn after a client has had it. Some space its reasoning anew, or move it."""
        functions = [call["function"] for call in message.get("tool_calls", ())]
        split = self._template.form.split(message["content"])
        reasoning = split.reasoning or reasoning_of(message).strip()
        return json.dumps([position, reasoning, split.rest.strip(), functions], sort_keys=True, default=str)


def _as_a_placeholder(turn: Message) -> Message:
    """Return a turn that the template follows as it would this one, and whose end can be found in the text."""
    if "tool_calls" not in turn:
        return {"role": "assistant", "content": _PLACEHOLDER}
    calls = [call | {"function": call["function"] | {"arguments": {"at": _PLACEHOLDER}}} for call in turn["tool_calls"]]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _as_plain_text(message: Message) -> str:
    content = message["content"]
    return f"\n<tool_response>\n{content}\n</tool_response>\n" if message["role"] == "tool" else content

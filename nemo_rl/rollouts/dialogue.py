"""From a growing chat to each turn's tokens, without tokenising again what the policy has sampled."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from nemo_rl.config.environment import EpisodeConfig
from nemo_rl.data.chat.reasoning import reasoning_of
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.chat.shims import features_of
from nemo_rl.data.chat.variables import Variables
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.task import Message, Tool
from nemo_rl.rollouts.reply import Reply

_PLACEHOLDER = "Qzplaceholder"  # a word that no template or message holds
_PROMPT_END_TOKENS = 64  # how far back from a prompt's end to look for a generation prompt that opens the reasoning


@dataclass(frozen=True)
class Context:
    """A text together with its tokens.

    Each boundary is a pair `(characters, tokens)`, and says that the first so many characters are exactly the first
    so many tokens. A context can be cut at a boundary without tokenising anything again.
    """

    text: str = ""
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    boundaries: tuple[tuple[int, int], ...] = ()

    def extended(self, text: str, tokens: Sequence[int]) -> "Context":
        """Return this context followed by a text and its tokens, with a boundary at the new end."""
        boundary = len(self.text) + len(text), len(self.tokens) + len(tokens)
        return Context(self.text + text, self.tokens + array("i", tokens), (*self.boundaries, boundary))

    def common_prefix(self, text: str) -> "Context":
        """Return the longest part of this context that ends at a boundary and that `text` begins with."""
        for index, (characters, tokens) in reversed(list(enumerate(self.boundaries))):
            if text.startswith(self.text[:characters]):
                return Context(self.text[:characters], self.tokens[:tokens], self.boundaries[: index + 1])
        return Context()


@dataclass(frozen=True)
class Prompt:
    """What the policy is asked for one reply: the chat so far, the tools, and the tokens that they became."""

    messages: list[Message]
    tools: list[Tool] | None
    context: Context
    variables: Variables = field(default_factory=dict)  # the template's, such as `enable_thinking`

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools or ()]


class _SampledTurn(NamedTuple):
    """One of the policy's replies, in the two forms in which it is needed later."""

    message: Message  # as an environment gets it
    for_history: Message  # as the template gets it


class Dialogue:
    """The prompts and replies of one episode.

    The template writes the whole chat for each turn. Where that text begins with what the engine has seen and sampled,
    those very tokens stand for it, and only the rest is tokenised.
    """

    def __init__(
        self,
        renderer: PromptRenderer,
        replies: ReplyReader,
        options: EpisodeConfig,
        row_variables: Variables | None = None,
    ) -> None:
        """`row_variables` are the task's own for the template. They hold wherever a request does not set others."""
        self._row_variables = row_variables
        self._renderer = renderer
        self._template = renderer.template
        self._replies = replies
        self._options = options
        self._branches: list[Context] = []  # each ends with a sampled turn; an agent may keep several chats going
        self._sampled_turns: dict[str, _SampledTurn] = {}  # by `_turn_key`
        # The newest sampled turn: its position in the chat, the text before it, and the template's variables.
        self._last_position = 0
        self._last_prefix = ""
        self._last_variables: Variables = {}

    def opening(self, messages: list[Message], tools: list[Tool] | None) -> Prompt:
        """Return the first prompt of an episode, cut to the limit of a prompt's length.

        Its text is left empty, and is rendered only if a second turn needs it.
        """
        variables = self._template.variables_read(self._row_variables, tools)
        tokens = self._renderer.prompt(messages, tools, variables)
        return Prompt(messages, tools, Context("", array("i", tokens)), variables)

    def prompt(self, messages: list[Message], tools: list[Tool] | None, variables: Variables | None = None) -> Prompt:
        """Return the prompt for the next reply. Only the text that the engine has not yet seen is tokenised."""
        variables = self._template.variables_read(self._row_variables, tools) | (variables or {})
        text = self._prompt_text(messages, tools, variables)
        prefixes = [branch.common_prefix(text) for branch in self._branches]
        known = max(prefixes, key=lambda prefix: len(prefix.text), default=Context())
        rest = text[len(known.text) :]
        context = known.extended(rest, self._template.encode_after(known.text, rest))
        return Prompt(messages, tools, context, variables)

    def message(self, prompt: Prompt, reply: Reply, text: str | None = None) -> Message:
        """Parse a reply into a chat message with its reasoning, content and tool calls.

        The message's `response` is the whole text. Pass `text` to parse only that part of the reply.
        """
        if text is None:
            if reply.text is None:
                reply.text = self._template.decode(reply.without_stop_token)
            text = reply.text
        message = self._replies.read(text, self.prompt_end(prompt), prompt.tools, len(prompt.messages))
        return message | {"response": text}

    def reasoning_end(self, prompt: Prompt, text: str) -> int:
        """Return the position in a reply's text at which all that follows its reasoning begins."""
        return len(text) - len(self._template.form.split(text, self.prompt_end(prompt)).rest)

    def remember(self, prompt: Prompt, reply: Reply, *forms: Message) -> None:
        """Keep a reply's tokens, so that a later prompt can continue from them.

        `forms` are the messages by which a later chat may refer to this reply.
        """
        message = self.message(prompt, reply)
        context = prompt.context
        if not context.boundaries:  # it comes from `opening`, and has no text yet
            text = self._render(prompt.messages, prompt.tools, prompt.variables)
            context = Context().extended(text, context.tokens)
        prefix = context.text

        context = context.extended(message["response"], reply.without_stop_token)
        stop_tokens = reply.tokens[len(reply.without_stop_token) :]
        if stop_tokens:
            context = context.extended(self._template.decode(stop_tokens), stop_tokens)
        elif not self._options.close_stopped_turns:
            # The template will write an end of turn here. Pairing that text with no tokens leaves it out.
            context = context.extended(self._template.stop_text, [])
        others = [branch for branch in self._branches if context.tokens[: len(branch.tokens)] != branch.tokens]
        self._branches = [*others, context]

        turn = _SampledTurn(message, self._replies.for_history(message, self.prompt_end(prompt)))
        position = len(prompt.messages)
        for form in forms:
            self._sampled_turns[self._turn_key(position, form)] = turn
        self._last_position = position
        self._last_prefix = prefix
        self._last_variables = prompt.variables

    def as_sampled(self, messages: list[Message]) -> list[Message]:
        """Return a client's chat with each of the policy's own turns as it was read when it was sampled."""
        turns = (self._turn_at(position, message) for position, message in enumerate(messages))
        return [turn.message if turn else message for turn, message in zip(turns, messages, strict=True)]

    def tokenize_whole_chat(self, prompt: Prompt) -> "array[int]":
        """Return the tokens of the whole chat, rendered and tokenised in one piece."""
        text = self._render(prompt.messages, prompt.tools, prompt.variables)
        return array("i", self._template.encode([text])[0])

    def prompt_end(self, prompt: Prompt) -> str:
        """Return the last of a prompt's text, which shows whether it opens the reasoning."""
        return self._template.decode(prompt.context.tokens[-_PROMPT_END_TOKENS:])

    def _prompt_text(self, messages: list[Message], tools: list[Tool] | None, variables: Variables) -> str:
        """Return the text of the next prompt, built as `turn_format` says."""
        # Other variables may change any part of the text, so nothing can be appended to the last.
        if self._options.turn_format == "chat" or not self._branches or variables != self._last_variables:
            return self._render(messages, tools, variables)
        position = self._last_position
        turn = self._turn_at(position, messages[position]) if position < len(messages) else None
        if turn is None:  # an agent has begun another chat
            return self._render(messages, tools, variables)

        so_far = self._last_prefix + turn.message["response"]
        new_messages = messages[position + 1 :]
        if self._options.turn_format == "continued":
            return so_far + "".join(map(_as_plain_text, new_messages))
        # Render the chat with a placeholder for the reply, to learn what the template writes after a reply.
        probe = [*messages[:position], _placeholder_turn(turn.for_history), *new_messages]
        rest = self._render(probe, tools, variables).rpartition(_PLACEHOLDER)[2]
        if "tool_calls" in turn.for_history:  # the policy has closed its call itself
            ends = [rest.index(end) for end in self._template.end_texts if end in rest]
            rest = rest[min(ends, default=0) :]
        return so_far + rest

    def _render(self, messages: list[Message], tools: list[Tool] | None, variables: Variables) -> str:
        """Return the whole chat as the template writes it, with the generation prompt."""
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
        """Return the sampled turn that a message stands for, or None if the policy did not write it."""
        if message["role"] != "assistant" or not self._sampled_turns:
            return None
        return self._sampled_turns.get(self._turn_key(position, message))

    def _turn_key(self, position: int, message: Message) -> str:
        """Return a key by which to recognise a sampled turn when a client sends it back.

        Clients change the white space around reasoning, or move it to another field, so the key ignores both.
        """
        functions = [call["function"] for call in message.get("tool_calls", ())]
        split = self._template.form.split(message["content"])
        reasoning = split.reasoning or reasoning_of(message).strip()
        return json.dumps([position, reasoning, split.rest.strip(), functions], sort_keys=True, default=str)


def _placeholder_turn(turn: Message) -> Message:
    """Return a stand-in for a turn. The template writes the same text after it, and its end is easy to find."""
    if "tool_calls" not in turn:
        return {"role": "assistant", "content": _PLACEHOLDER}
    calls = [call | {"function": call["function"] | {"arguments": {"at": _PLACEHOLDER}}} for call in turn["tool_calls"]]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _as_plain_text(message: Message) -> str:
    """Return an observation as it is appended under `turn_format=continued`, with no role header."""
    content = message["content"]
    return f"\n<tool_response>\n{content}\n</tool_response>\n" if message["role"] == "tool" else content

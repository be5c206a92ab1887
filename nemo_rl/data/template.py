"""A tokenizer's chat template, and what it does with tools and at the end of a turn."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby
from os.path import commonprefix
from typing import Any

from nemo_rl.data.media import markers_in, payload
from nemo_rl.data.processing import Processor
from nemo_rl.data.task import Message, Tool
from nemo_rl.data.template_variables import Variables
from nemo_rl.errors import UserError

MARK = "\N{SNOWMAN}"  # text that no template writes
_LONGEST_CUE = 64  # characters
_HELLO = [{"role": "user", "content": "Hello"}]
_TOOLS_PROMPT = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n"
    'To call one, write <tool_call>\n{{"name": NAME, "arguments": ARGUMENTS}}\n</tool_call>'
)


def says(text: str, content: str) -> bool:
    """Whether a rendering has a message's content, however it is spaced."""
    return content in text or "".join(content.split()) in "".join(text.split())


class Template:
    def __init__(self, tokenizer: Any, processor: Processor | None = None) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        self.encode([MARK])  # the first call sets the tokenizer up, which threads must not do at once

    def require(self) -> None:
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{self.tokenizer.name_or_path} has no chat template. Set policy.chat_template to chatml, qwen, "
                "alpaca or plain, to a Jinja file, or to a model that has one."
            )

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        *,
        cue: bool = False,
        variables: Variables | None = None,
    ) -> str:
        """Write a chat as text. With `cue`, it ends where the assistant speaks. `variables` go to the template."""
        self.require()
        if (tools or any("tool_calls" in message for message in messages)) and not self.knows_tools:
            messages, tools = _spelled_out(messages, tools), None
        write = partial(
            self.tokenizer.apply_chat_template,
            tools=tools,
            tokenize=False,
            add_generation_prompt=cue,
            **(variables or {}),
        )
        if not (processor := self.processor):
            if markers_in(text := write(messages)):
                raise UserError(
                    f"{self.tokenizer.name_or_path} reads only text, and a message holds an image or a video"
                )
            return text
        parts = [processor.as_parts(m) if self._takes_only_parts or markers_in(m["content"]) else m for m in messages]
        try:
            return processor.with_markers(write(parts))
        except TypeError as error:
            raise UserError(f"policy.chat_template: the template takes no images or videos ({error})") from error

    @cached_property
    def _takes_only_parts(self) -> bool:
        return "Hello" not in self.tokenizer.apply_chat_template(_HELLO, tokenize=False)

    def turn(
        self, messages: list[Message], tools: list[Tool] | None = None, variables: Variables | None = None
    ) -> tuple[str, str]:
        """The prompt that the last message would be sampled from, and that message as it would have to be sampled."""
        render = partial(self.render, tools=tools, variables=variables)
        prompt, whole = render(messages[:-1], cue=True), render(messages)
        start = len(prompt) if whole.startswith(prompt) else self._start_of_reply(messages, render, prompt, whole)
        reply = whole[start:]
        content = messages[-1]["content"]
        if "tool_calls" not in messages[-1] and not says(prompt[-_LONGEST_CUE:] + reply, content):
            # The template hides reasoning, which the model must write all the same. Its cue may have begun it.
            content, cue = content.lstrip(), prompt.rstrip()[-_LONGEST_CUE:]
            begun = next((cue[i:] for i in range(len(cue) - 2) if content.startswith(cue[i:])), "")
            reply = content.removeprefix(begun).lstrip() + self.sample_text().rpartition(MARK)[2]
        return prompt, reply + ("" if self.stop_token is not None else self.tokenizer.eos_token or "")

    def _start_of_reply(self, messages: list[Message], render: Callable[..., str], prompt: str, whole: str) -> int:
        """Where the cue or the history looks different once there is a reply: after the cue, or else at its text."""
        other = render([*messages[:-1], {"role": "assistant", "content": MARK}])
        start = len(commonprefix([whole, other]))  # noqa: RUF071 (of characters, on purpose)
        cue = prompt[len(commonprefix([prompt, render(messages[:-1])])) :]  # noqa: RUF071
        found = whole.rfind(cue, 0, start + len(cue)) if cue.strip() else -1
        return start if found < 0 else found + len(cue)

    def encode(self, texts: list[str]) -> list[list[int]]:
        # The template writes the special tokens. The tokenizer's own would be a second BOS.
        options = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
        plain = list(map(self.processor.plain, texts)) if self.processor else texts
        encoded = self.tokenizer(plain, verbose=False, **options)["input_ids"] if texts else []
        return list(map(self.processor.expanded, texts, encoded)) if self.processor else encoded

    def decode(self, tokens: Sequence[int], *, special_tokens: bool = True) -> str:
        """An image's patches are shown as one."""
        if self.processor:
            runs = ((token, list(run)) for token, run in groupby(tokens))
            tokens = [
                t for token, run in runs for t in ([self.processor.patches[payload(token).kind]] if token < 0 else run)
            ]
        return self.tokenizer.decode(list(tokens), skip_special_tokens=not special_tokens)

    def encode_after(self, before: str, text: str) -> list[int]:
        """As the text is tokenised in its place. On its own, some tokenizers would put a space before it."""
        anchor, joined, alone = self.encode([before[-_LONGEST_CUE:], before[-_LONGEST_CUE:] + text, text])
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else alone

    def sample_text(self) -> str:
        """A short chat, as the template writes it."""
        try:
            return self.render([*_HELLO, {"role": "assistant", "content": MARK}])
        except UserError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"policy.chat_template: the template fails on a simple chat: {error}") from error

    @cached_property
    def stop_token(self) -> int | None:
        """The token with which the template ends the assistant's turn. If it has none, `turn` adds the tokenizer's."""
        if not self.tokenizer.chat_template:
            return None
        _, found, ending = self.sample_text().rpartition(MARK)
        if not found:
            raise UserError("policy.chat_template: the template does not write the assistant's messages")
        added = self.tokenizer.added_tokens_decoder
        tokens = self.encode([ending])[0]
        return next((t for t in tokens if t in added and added[t].content.strip() and t != self._unknown), None)

    @cached_property
    def stop_text(self) -> str:
        return "" if self.stop_token is None else self.tokenizer.decode([self.stop_token])

    def defused(self, text: str) -> str:
        """Text from outside, in which nothing reads as a special token, and which any tokenizer accepts."""
        whole = text.encode(errors="replace").decode()
        return self._special.sub(lambda found: f"{found[0][0]}\N{ZERO WIDTH SPACE}{found[0][1:]}", whole)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        return re.compile("|".join(re.escape(token.content) for token in added if token.special) or "(?!)")

    @cached_property
    def opening_tokens(self) -> list[int]:
        """What the tokenizer puts before a plain text."""
        bare, wrapped = self.encode(["a"])[0], self.tokenizer.encode("a", add_special_tokens=True)
        return wrapped[: wrapped.index(bare[0])]

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides the tokens, the date included for a template that writes it."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        chat = tokenizer.chat_template and (tokenizer.chat_template, self.sample_text())
        chat = (chat, self.processor.own.to_json_string()) if self.processor else chat
        return hashlib.sha256(repr((rules, tokenizer.special_tokens_map, chat)).encode()).hexdigest()

    @property
    def _unknown(self) -> int | None:
        return None if self.tokenizer.unk_token == self.tokenizer.eos_token else self.tokenizer.unk_token_id

    @cached_property
    def knows_tools(self) -> bool:
        schema = {"name": "look", "description": "SCHEMA", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"at": "ARGUMENT"}}}
        chat = [*_HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}]
        chat += [{"role": "tool", "content": "RESULT", "name": "look", "tool_call_id": "abcdefghi"}]
        try:
            text = self.tokenizer.apply_chat_template(
                chat, tools=[{"type": "function", "function": schema}], tokenize=False
            )
        except Exception:  # such as its refusal of the role
            text = ""
        return all(word in text for word in ("SCHEMA", "ARGUMENT", "RESULT"))


def _spelled_out(messages: list[Message], tools: list[Tool] | None) -> list[Message]:
    """Tools, calls and results as text in the tags of Hermes and Qwen, for a template that would leave them out."""
    plain = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in run:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))})
    if tools:
        return with_instruction(plain, _TOOLS_PROMPT.format("\n".join(map(_json, tools))))
    return plain


def with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """Add an instruction to a chat's first message. Some templates would refuse a system message of its own."""
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instruction}"}, *rest]
    return [first | {"content": f"{instruction}\n\n{first['content']}"}, *rest]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)

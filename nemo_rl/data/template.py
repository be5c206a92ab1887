"""A tokenizer with its chat template: from chats to text, and between text and tokens."""

import hashlib
import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl.checkpoint.files import checksum
from nemo_rl.data.byte_table import ByteTable
from nemo_rl.data.chat import probes, shims
from nemo_rl.data.chat.reasoning import REASONING_KEYS, reasoning_of, without_reasoning
from nemo_rl.data.chat.reply_form import ReplyForm
from nemo_rl.data.chat.shims import Feature, features_of
from nemo_rl.data.chat.structure import inline_reasoning, with_calls_apart, with_reasoning_apart
from nemo_rl.data.chat.variables import Variables, row_variables
from nemo_rl.data.media import markers_in, payload
from nemo_rl.data.processing import Processor
from nemo_rl.data.task import Message, Tool
from nemo_rl.data.tokenizing import encode_in_place
from nemo_rl.errors import UserError
from nemo_rl.user_code import fingerprint_of

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"']*)\1\s*\)""")
_LONG_TEXT_TOKENS = 512  # a run whose texts are all shorter does not repay the making of a `ByteTable`


class TemplateRefusal(Exception):
    """The chat template has raised an error. A template is a program, and can raise anything."""


class Template:
    """A tokenizer with its chat template: renders chats as text, and converts between text and tokens.

    Templates differ in what they can write, and none says so. This class finds out by rendering the small chats of
    `chat.probes`. Where a template would lose reasoning or tool calls, a shim from `chat.shims` goes before it.

    A multimodal model has a `processor` in a run with images. In a run on text it has `why_no_images` instead, which
    completes the error for an image.
    """

    def __init__(self, tokenizer: Any, processor: Processor | None = None, why_no_images: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self.why_no_images = why_no_images
        # The features that this run's chats have had, and those that an earlier stage's had.
        self.used_features: set[Feature] = set(shims.shimmed_features("".join(self._sources.values())))
        self._held_date: datetime | None = None
        self.encode(["a"])  # the first call sets the tokenizer up, which threads must not do at once

    def require(self) -> None:
        """Raise a `UserError` if the tokenizer has no chat template."""
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{self.tokenizer.name_or_path} has no chat template. Set policy.chat_template to chatml, qwen, "
                "alpaca or plain, to a Jinja file, or to a model that has one."
            )

    def hold_the_date(self) -> None:
        """Have a template that writes today's date, as Llama 3.2's and gpt-oss's do, keep it after midnight."""
        self._held_date = datetime.now().astimezone()

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        *,
        generation_prompt: bool = False,
        variables: Variables | None = None,
    ) -> str:
        """Write a chat as text, optionally followed by the generation prompt. `variables` go to the template."""
        self.require()
        shim = self._shims_for(features_of(messages, tools))
        return self._apply_template(shim, messages, tools, generation_prompt, variables or {})

    def variables_read(self, given: Variables | None, tools: list[Tool] | None) -> Variables:
        """Return those of a row's variables that this template reads. The row may have been made for another family."""
        if not given:
            return {}
        self.require()
        known = row_variables(self.tokenizer, with_tools=bool(tools))
        return {name: value for name, value in given.items() if name in known}

    def structured(self, message: Message, tools: list[Tool] | None) -> Message:
        """Return a message from a row or a client with its reasoning and calls in the fields that this template reads.

        Reasoning or calls that are written in the content stay there if the template would write them in just that way.
        """
        if message["role"] != "assistant":
            return message
        form = self.form
        if tagged := inline_reasoning(reasoning_of(message), form):  # some rows keep the marks in the reasoning's field
            message = without_reasoning(message) | {"reasoning_content": f"{tagged.reasoning}\n{tagged.rest}".strip()}
        if split := inline_reasoning(message["content"], form):
            assert split.marks
            is_whole = message["content"].lstrip().startswith(split.marks.opener) and not reasoning_of(message)
            is_foreign = split.marks.closer_is_shared or (form.writes_marks and split.marks != form.marks)
            if form.has_reasoning_field or is_foreign or not is_whole:
                message = with_reasoning_apart(message, form)
        if tools and self.writes_calls:
            return with_calls_apart(message)
        return message

    @contextmanager
    def with_used_shims(self) -> Iterator[Any]:
        """Yield the tokenizer to save: its template renders this run's chats as the run does."""
        own = self.tokenizer.chat_template
        used = self._shims_for(self.used_features) if own else ""
        sources = {name: used + shims.without_shims(source) for name, source in self._sources.items()}
        self.tokenizer.chat_template = sources if isinstance(own, dict) else sources.get("default")
        try:
            yield self.tokenizer
        finally:
            self.tokenizer.chat_template = own

    @cached_property
    def form(self) -> ReplyForm:
        """What the template writes around reasoning and content."""

        def render(messages: list[Message], generation_prompt: bool) -> str:
            if "tools" in features_of(messages, None):
                shim = self._native_calls_shim or ""
                return self._render_probe(messages, shim=shim, tools=probes.TOOLS, generation_prompt=generation_prompt)
            if text := self._render_probe(messages, generation_prompt=generation_prompt):
                return text
            # A template for tools alone may refuse a chat without any.
            return self._render_probe(messages, tools=probes.TOOLS, generation_prompt=generation_prompt)

        response_template = getattr(self.tokenizer, "response_template", None)
        return ReplyForm.learn(render, self._source(None) if self._sources else "", response_template)

    @property
    def writes_calls(self) -> bool:
        """Whether the template has a form of its own for calls and their results."""
        return self._native_calls_shim is not None

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenise texts. No special tokens are added, because the template writes them: there would be two BOS."""
        if not texts:
            return []
        plain = [self.processor.plain(text) for text in texts] if self.processor else texts
        encoded = self.tokenizer(
            plain, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )["input_ids"]
        if self.processor:
            return [self.processor.expanded(text, tokens) for text, tokens in zip(texts, encoded, strict=True)]
        return encoded

    def encode_after(self, before: str, text: str) -> list[int]:
        """Tokenise `text` as the continuation of `before`. On its own, some tokenizers would put a space before it."""
        return self.encode_in_place([(before, text)])[0].tolist()

    def encode_in_place(self, pairs: Sequence[tuple[str, str]]) -> list["array[int]"]:
        """Tokenise the second text of each pair behind the first. A very long one is taken piece by piece."""
        return encode_in_place(self.encode, pairs)

    def decode(self, tokens: Sequence[int], *, special_tokens: bool = True) -> str:
        """Return the text of these tokens. An image's patches are shown as one token."""
        ids = np.asarray(tokens, np.int32)
        if self.processor and (ids < 0).any():
            shown = []
            for token, run in groupby(tokens):
                if token < 0:
                    shown.append(self.processor.patches[payload(token).kind])
                else:
                    shown.extend(run)
            ids = np.asarray(shown)
        if special_tokens and len(ids) >= _LONG_TEXT_TOKENS and self._byte_table:
            return self._byte_table.decode(ids)
        # transformers checks each item of a list in Python, which takes longer than decoding it. A tokenizer that is
        # not fast may be a model's own code, which expects a list.
        return self.tokenizer.decode(
            ids if self.tokenizer.is_fast else ids.tolist(), skip_special_tokens=not special_tokens
        )

    def sample_text(self) -> str:
        """Return a short chat as the template writes it."""
        try:
            return self.render([probes.ASKED, probes.ANSWERED])
        except TemplateRefusal as error:
            raise UserError(f"policy.chat_template: the template fails on a simple chat: {error}") from error

    @cached_property
    def stop_token(self) -> int | None:
        """The token with which the template ends the assistant's turn, if it has one."""
        if not self.tokenizer.chat_template:
            return None
        _, found, ending = self.sample_text().rpartition(probes.CONTENT)
        if not found:
            raise UserError("policy.chat_template: the template does not write the assistant's messages")
        within_a_reply = self._added_tokens_in(self.form.inner_text)
        return next((token for token in self._added_tokens_in(ending) if token not in within_a_reply), None)

    @cached_property
    def end_tokens(self) -> list[int]:
        """`stop_token`, and the token that ends a turn of calls where that is another, as in gpt-oss and Gemma 4."""
        if self.stop_token is None:
            return []
        called = self._render_probe_with_tools(self._native_calls_shim or "", [probes.ASKED, probes.CALLED])
        after_call = self._added_tokens_in(called.partition(probes.VALUES[0])[2])
        if not after_call or self.stop_token in after_call or self.tokenizer.eos_token_id in after_call:
            return [self.stop_token]
        prompt = self._render_probe([probes.ASKED], generation_prompt=True)
        in_generation_prompt = self._added_tokens_in(prompt.rpartition(probes.QUESTION)[2])
        candidates = [token for token in after_call if token not in in_generation_prompt]
        return [self.stop_token, *candidates[-1:]]

    @cached_property
    def end_texts(self) -> list[str]:
        """The text of each of `end_tokens`."""
        return [self.tokenizer.decode([token]) for token in self.end_tokens]

    @property
    def stop_text(self) -> str:
        """The text of `stop_token`, or "" if there is none."""
        return self.end_texts[0] if self.end_texts else ""

    def escape_special_tokens(self, text: str) -> str:
        """Make untrusted text safe to tokenise.

        A zero-width space breaks up whatever would read as a special token, and a lone surrogate becomes "?".
        """
        whole = text.encode(errors="replace").decode()
        return self._special_token_pattern.sub(lambda found: f"{found[0][0]}\N{ZERO WIDTH SPACE}{found[0][1:]}", whole)

    @cached_property
    def opening_tokens(self) -> list[int]:
        """The tokens that the tokenizer puts before a plain text, such as BOS."""
        bare = self.encode(["a"])[0]
        wrapped = self.tokenizer.encode("a", add_special_tokens=True)
        return wrapped[: wrapped.index(bare[0])]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that decides a chat's tokens, including today's date if the template writes it."""
        tokenizer = self.tokenizer
        parts = [
            fingerprint_of(type(tokenizer)),  # which may be the model's own code
            self._tokenizer_rules(),
            tokenizer.special_tokens_map,
            tokenizer.split_special_tokens,
            getattr(tokenizer, "response_template", None),
            tokenizer.chat_template,
            self.why_no_images,
        ]
        if tokenizer.chat_template:  # a template may write the date only with a system message, or only with tools
            chat = [{"role": "system", "content": probes.DESCRIPTION}, probes.ASKED]
            parts.append(self.sample_text())
            parts += [self._render_probe(chat, tools=tools, generation_prompt=True) for tools in (None, probes.TOOLS)]
        if self.processor:
            parts.append(self.processor.own.to_json_string())
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _tokenizer_rules(self) -> Any:
        """Return what decides how the tokenizer splits a text."""
        tokenizer = self.tokenizer
        if tokenizer.is_fast:
            return tokenizer.backend_tokenizer.to_str()
        # One that is written in Python has its merges or scores in files, and its flags among its arguments.
        arguments = tokenizer.init_kwargs
        paths = [Path(arguments[name]) for name in tokenizer.vocab_files_names if arguments.get(name)]
        flags = {name: value for name, value in arguments.items() if isinstance(value, bool | dict)}
        return sorted(tokenizer.get_vocab().items()), [checksum(path) for path in paths if path.is_file()], flags

    @cached_property
    def _byte_table(self) -> ByteTable | None:
        return ByteTable.of(self.tokenizer)

    @cached_property
    def _sources(self) -> dict[str, str]:
        """The tokenizer's templates by name. Some have a second one for chats with tools."""
        own = self.tokenizer.chat_template
        if isinstance(own, dict):
            return dict(own)
        return {"default": own} if own else {}

    def _source(self, tools: list[Tool] | None) -> str:
        """Return the Jinja that renders a chat with these tools, without the shims of an earlier stage of training."""
        if tools and "tool_use" in self._sources:
            return shims.without_shims(self._sources["tool_use"])
        if "default" not in self._sources:
            raise UserError(f"policy.chat_template: none of the templates {list(self._sources)} is the default one")
        return shims.without_shims(self._sources["default"])

    def _shims_for(self, features: Collection[Feature]) -> str:
        """Return the Jinja that goes before the template for a chat with these features."""
        shim = ""
        if "reasoning" in features:
            shim += self._reasoning_shim
        if "tools" in features:
            shim += self._tools_shim
        return shim

    @cached_property
    def _reasoning_shim(self) -> str:
        """The Jinja that makes the template write a message's `reasoning_content`, or "" if none is needed or works."""
        if self.form.has_reasoning_field:
            return shims.labelled("reasoning", shims.reasoning_key_shim(self._render_probe_as_written))
        marks = self.form.marks
        shim = shims.labelled("reasoning", shims.reasoning_shim(marks))
        if not self.form.writes_marks:
            return shim
        # A template that writes marks may also hide the block, or write its own beside it.
        chat = self._render_probe([probes.ASKED, probes.REASONED], shim=shim)
        reply = chat.rpartition(probes.QUESTION)[2]
        is_one_block = reply.count(marks.opener) == reply.count(marks.closer) == 1
        return shim if is_one_block and probes.REASONING in reply else ""

    @cached_property
    def _tools_shim(self) -> str:
        """The Jinja that makes the template show tools, calls and their results."""
        return shims.labelled("tools", shims.tools_shim(self._render_probe_with_tools, self._native_calls_shim))

    @cached_property
    def _native_calls_shim(self) -> str | None:
        """The Jinja that the template needs to write calls in its own form, or None if it has no such form."""
        return shims.native_calls_shim(self._render_probe_with_tools)

    def _render_probe_with_tools(self, shim: str, messages: list[Message]) -> str:
        return self._render_probe(messages, shim=shim, tools=probes.TOOLS)

    def _render_probe_as_written(self, shim: str, messages: list[Message]) -> str:
        """Render a probe with only the keys that it has, as transformers does for an export."""
        if self._takes_only_parts:
            messages = list(map(self._as_parts, messages))
        try:
            return self.tokenizer.apply_chat_template(messages, chat_template=shim + self._source(None), tokenize=False)
        except Exception:  # a template is a program, and can raise anything
            return ""

    def _render_probe(
        self,
        messages: list[Message],
        *,
        shim: str = "",
        tools: list[Tool] | None = None,
        generation_prompt: bool = False,
    ) -> str:
        """Render a probe, or return "" if there is no template or it refuses the probe."""
        if not self._sources:
            return ""
        try:
            return self._apply_template(shim, messages, tools, generation_prompt, variables={})
        except TemplateRefusal:
            return ""

    def _apply_template(
        self,
        shim: str,
        messages: list[Message],
        tools: list[Tool] | None,
        generation_prompt: bool,
        variables: Variables,
    ) -> str:
        """Render a chat with the shim and the template, or raise `TemplateRefusal`."""
        source = shim + self._source(tools)
        if date := self._held_date:  # transformers hands a template no function of ours, so the calls are replaced
            source = _TODAY.sub(lambda call: repr(date.strftime(call["format"])), source)
        given = [self._for_template(message) for message in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                given,
                tools=tools,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **variables,
            )
        except Exception as error:
            if isinstance(error, TypeError) and any(markers_in(message["content"]) for message in messages):
                raise UserError(f"policy.chat_template: the template takes no images or videos ({error})") from error
            raise TemplateRefusal(str(error)) from error
        if self.processor:
            return self.processor.with_markers(text)
        if markers_in(text) and self.why_no_images:
            raise UserError(f"a message holds an image or a video, and {self.why_no_images}")
        if markers_in(text):
            raise UserError(f"{self.tokenizer.name_or_path} reads only text, and a message holds an image or a video")
        return text

    def _for_template(self, message: Message) -> Message:
        """Return a message with its reasoning under every name that templates read, and as parts if it must be."""
        if any(key in message for key in REASONING_KEYS):
            reasoning = reasoning_of(message)
            message = without_reasoning(message) | dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)
        if self._takes_only_parts or (self.processor and markers_in(message["content"])):
            return self._as_parts(message)
        return message

    def _as_parts(self, message: Message) -> Message:
        if self.processor:
            return self.processor.as_parts(message)
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether the template loses content that is a string, as some vision models' do, and needs a list of parts."""
        if not (self.processor or self.why_no_images):
            return False
        try:
            source = self._source(None)
            text = self.tokenizer.apply_chat_template([probes.ASKED], chat_template=source, tokenize=False)
        except Exception:  # a template is a program, and can raise anything. Rendering a row will report it.
            return False
        return probes.QUESTION not in text

    def _added_tokens_in(self, text: str) -> list[int]:
        """Return the added tokens in a text, such as `<|im_end|>`, other than white space and the unknown token."""
        tokenizer = self.tokenizer
        added = tokenizer.added_tokens_decoder
        unknown = None if tokenizer.unk_token == tokenizer.eos_token else tokenizer.unk_token_id
        tokens = self.encode([text])[0]
        return [token for token in tokens if token in added and added[token].content.strip() and token != unknown]

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        """A pattern for the text of any special token. If there is none, it never matches."""
        added = self.tokenizer.added_tokens_decoder.values()
        return re.compile("|".join(re.escape(token.content) for token in added if token.special) or "(?!)")


def with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """Add an instruction to a chat's first message. Some templates would refuse a system message of its own."""
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instruction}"}, *rest]
    return [first | {"content": f"{instruction}\n\n{first['content']}"}, *rest]

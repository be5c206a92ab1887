"""Reading a sampled reply into its reasoning, content and calls, and giving it back to the template."""

import json
import re
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from nemo_rl.data.chat import probes
from nemo_rl.data.chat.atoms import atoms, common_start, is_mark
from nemo_rl.data.chat.call_forms import (
    Calls,
    Examples,
    Function,
    Reader,
    ResponseTemplate,
    candidate_readers,
    read_with,
)
from nemo_rl.data.chat.reasoning import without_reasoning
from nemo_rl.data.chat.turns import Unwritable, write_turn
from nemo_rl.data.chat.variables import Variables
from nemo_rl.data.task import Message, Tool
from nemo_rl.data.template import Template, TemplateRefusal
from nemo_rl.errors import UserError

_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
_CONTROL_MARK = re.compile(r"<\|[^<>]*\|>")
EMPTY_REPLY = "..."  # Mistral's templates refuse a reply with no text


def without_control_marks(text: str) -> str:
    """Remove marks such as `<|channel|>`, which some templates refuse in a message."""
    return _CONTROL_MARK.sub("", text)


def call_id(position: int, index: int) -> str:
    """Name a call by its message's place in the chat. Mistral's templates insist on nine letters or digits."""
    return f"c{position:04}{index:04}"


class ReplyReader:
    """Reads the replies of a model that writes them as its chat template does."""

    def __init__(self, template: Template, response_template: ResponseTemplate | None = None, key: str = "") -> None:
        """Create a reader. A `response_template` from the user, set by the option `key`, decides how calls are read."""
        self._template = template
        self._user_response_template = response_template
        self._key = key

    @property
    def reads_calls(self) -> bool:
        """Whether there is a parser that reads this template's tool calls back."""
        return self._reader is not None

    def require_calls(self) -> None:
        """Raise UserError unless calls can be read."""
        if self.reads_calls:
            return
        problem = f"{self._key}: the chat template writes a call as {self._examples.one_call!r}"
        if self._user_response_template:
            raise UserError(f"{problem}, which this response template does not read back.")
        raise UserError(
            f"{problem}, which cannot be read back. "
            "Set this key to a response template for that form, as transformers' parse_response takes it."
        )

    def read(self, text: str, prompt: str, tools: list[Tool] | None = None, position: int = 0) -> Message:
        """Return a reply as the message at that position of a chat. Only the end of `prompt` is looked at.

        It has `content`, and `reasoning_content` and `tool_calls` if there are any. Reasoning that never ends leaves
        the content empty. If a call makes no sense, it stays in the content, and `malformed` says why.
        """
        form = self._template.form
        split = form.split(text, prompt)  # a call that is only thought of is not made
        message: Message = {"role": "assistant", "content": form.unframed(split.rest)}
        if reasoning := form.unframed(split.reasoning).strip():
            message["reasoning_content"] = reasoning
        if not (tools and self._reader):
            return message
        try:
            content, functions, other_fields = self._read_calls(split.rest, tools)
        except _MALFORMED as error:
            return message | {"malformed": str(error).partition("\n")[0][:200]}
        if not functions:
            return message
        calls = []
        for index, function in enumerate(functions):
            calls.append({"id": call_id(position, index), "type": "function", "function": function})
        return {**other_fields, **message, "content": form.unframed(content).strip(), "tool_calls": calls}

    def for_history(self, message: Message, prompt: str) -> Message:
        """Return the form in which a sampled reply, with its text as `response`, goes back into the template.

        It is as near to the sampled text as the template allows, so that the next prompt continues the sampled tokens.
        """
        if message.get("tool_calls") and not self.keeps_written_calls:
            parts = {key: value for key, value in message.items() if key != "response"}
        else:
            parts = self._as_text(message["response"], prompt)
        # A policy can write anything, and no text of its own may stop the run.
        plain = without_reasoning(parts) | {"content": without_control_marks(parts["content"])}
        for candidate in (parts, plain, plain | {"content": ""}):
            with suppress(TemplateRefusal):
                self._template.render([probes.ASKED, candidate], probes.TOOLS if "tool_calls" in candidate else None)
                return candidate
        return {"role": "assistant", "content": EMPTY_REPLY}

    def examples(self, tools: list[Tool], variables: Variables) -> list[str]:
        """Return replies that call these tools as the template writes it, and differ wherever real calls may."""

        def written(arguments: dict[str, str]) -> str:
            return write_turn(self._template, [probes.ASKED, probes.calling(arguments)], probes.TOOLS, variables).reply

        with_arguments = [written({"at": "ARGUMENT"}), written({"by": "ARGUMENT"})]
        without_arguments = written({})
        replies = []
        for function in (tool["function"] for tool in tools):
            match function:
                case {"parameters": {"required": [_, *_]}}:
                    forms = with_arguments
                case _:
                    forms = [*with_arguments, without_arguments]
            replies += [form.replace(probes.NAMES[0], function["name"]) for form in forms]
        return replies

    @cached_property
    def call_marks(self) -> tuple[str, ...]:
        """The texts with which a call may begin, such as `<tool_call>`. Bare JSON and a Python list have none."""
        head = atoms(self._examples.one_call.partition(probes.NAMES[0])[0])
        if not head or head[0] in ("{", "["):
            return ()
        first = self._opening_mark if self._opening_mark and self._opening_mark.startswith(head[0]) else head[0]
        return tuple(filter(None, [first, self._opening_mark, *filter(is_mark, head)]))

    @cached_property
    def closing_mark(self) -> str | None:
        """The mark that ends a call, such as `</tool_call>`. Bare JSON has none."""
        after_only_call = atoms(self._examples.one_call.partition(probes.VALUES[0])[2])
        after_first_of_two = atoms(self._examples.two_calls.partition(probes.VALUES[0])[2])
        for closing in (common_start(after_only_call, after_first_of_two), after_only_call):
            if closing and is_mark(closing[-1]) and closing[-1] in self._examples.one_call:
                return closing[-1]
        return None

    @cached_property
    def keeps_written_calls(self) -> bool:
        """Whether a turn can go back into the template as the text that was sampled, with its calls in it."""

        def render(reply: Message) -> str:
            return self._template.render([probes.ASKED, reply, probes.RETURNED], probes.TOOLS, generation_prompt=True)

        try:
            return render(probes.CALLED) == render({"role": "assistant", "content": self._examples.one_call})
        except TemplateRefusal:  # some templates refuse a result that follows no call
            return False

    def _as_text(self, text: str, prompt: str) -> Message:
        """Return a sampled reply as a message with any calls left in its text, and its reasoning where it is kept."""
        form = self._template.form
        split = form.split(text, prompt)
        content = form.unframed(split.rest)
        if split.marks is None:
            return {"role": "assistant", "content": content}
        if form.has_reasoning_field or not split.is_finished:
            return {"role": "assistant", "content": content, "reasoning_content": split.reasoning}
        if split.marks.closer_is_shared:  # a channel, for which the template has no place
            return {"role": "assistant", "content": content}
        if prompt.rstrip().endswith(split.marks.opener):  # the history needs the opener that the prompt wrote
            text = prompt[prompt.rfind(split.marks.opener) :] + text
        return {"role": "assistant", "content": text}

    def _read_calls(self, text: str, tools: list[Tool]) -> Calls:
        """Parse the calls in a reply. A malformed one raises an error whose message the policy may be shown."""
        assert self._reader
        content, functions, other_fields = self._reader(text, tools)
        if self._opening_mark and self._opening_mark in content:
            example = self._examples.one_call.replace(probes.NAMES[0], "NAME").replace(probes.KEYS[0], "KEY")
            shown = " ".join(example.replace(probes.VALUES[0], "VALUE").split())
            raise ValueError(f"a call is written as {shown}")
        if len(functions) > 1 and not (self._examples.two_calls or self.keeps_written_calls):
            raise ValueError("a reply may hold only one call")
        return Calls(content, list(map(_checked_call, functions)), other_fields)

    @cached_property
    def _opening_mark(self) -> str | None:
        """The first mark that only a call has. If it is left in a reply's content, a call was malformed."""
        form = self._template.form
        if "to=functions." in self._examples.one_call:
            return "to=functions."
        elsewhere = form.before_content + form.inner_text + form.after_content
        head = atoms(self._examples.one_call.partition(probes.NAMES[0])[0])
        return next((atom for atom in head if is_mark(atom) and atom not in elsewhere), None)

    @cached_property
    def _examples(self) -> Examples:
        """The probes' calls as this template writes them."""
        both = dict(zip(probes.KEYS, probes.VALUES, strict=True))
        return Examples(
            one_call=self._example(probes.CALLED),
            two_calls=self._example(probes.calling(probes.ARGUMENTS, probes.ARGUMENTS)),
            two_arguments=self._example(probes.calling(both)),
        )

    def _example(self, message: Message) -> str:
        """Return a message's calls as the model would write them, or "" if the template cannot."""
        template = self._template
        try:
            prompt, reply, _ = write_turn(template, [probes.ASKED, message], probes.TOOLS)
        except (Unwritable, TemplateRefusal):
            return ""
        calls = template.form.split(reply, prompt).rest or reply
        ends = [end for end in (*template.end_texts, template.tokenizer.eos_token) if end and end in calls]
        if ends:
            calls = calls[: min(calls.rfind(end) for end in ends)]
        return calls.strip().removeprefix(template.form.before_content).strip()

    @cached_property
    def _reader(self) -> Reader | None:
        """The first reader that gets the template's examples right."""
        tokenizer = self._template.tokenizer
        examples = self._examples
        if not examples.one_call:
            return None
        readers: list[Reader] = []
        if response_template := self._user_response_template or getattr(tokenizer, "response_template", None):
            readers.append(partial(read_with, tokenizer, response_template))
        if not self._user_response_template:
            readers += candidate_readers(examples, tokenizer)
        return next(filter(self._reads_the_examples, readers), None)

    def _reads_the_examples(self, reader: Reader) -> bool:
        """Whether a reader gets the probes' calls back from the text that the template has made of them."""
        calls = [{"name": name, "arguments": probes.ARGUMENTS} for name in probes.NAMES]
        for text, expected in ((self._examples.one_call, calls[:1]), (self._examples.two_calls, calls)):
            if not text:  # the template refuses this example
                continue
            try:
                found = [_checked_call(function) for function in reader(text, probes.TOOLS).functions]
            except _MALFORMED:
                return False
            if found != expected:
                return False
        return True


def _checked_call(function: Function) -> dict[str, Any]:
    """Return a parsed call as its `name` and a dict of `arguments`, or raise ValueError."""
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(function.get("name"), str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    json.dumps([function["name"], arguments], ensure_ascii=False).encode()  # half a character cannot be tokenised
    return {"name": function["name"], "arguments": arguments}

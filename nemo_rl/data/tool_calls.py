"""Reading tool calls in the form in which a model's chat template writes them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from nemo_rl.data.task import Message, Tool
from nemo_rl.data.template import Template
from nemo_rl.data.template_variables import Variables
from nemo_rl.errors import UserError

# From a turn's text, its prompt and the tools to a message.
Reader = Callable[[str, str, list[Tool]], Message]

_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}, "required": ["at"]}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look", "parameters": _PARAMETERS}}]
_FUNCTION = {"name": "look", "arguments": {"at": "ARGUMENT"}}
_ASKED = {"role": "user", "content": "Hello"}
_CALLED = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abcdefghi", "type": "function", "function": _FUNCTION}],
}
_ANSWERED = {"role": "tool", "content": "RESULT", "name": "look", "tool_call_id": "abcdefghi"}
_IN_TAGS = {  # Qwen3-Coder's form, which later Qwen models share
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"content": "text", "repeats": True, "join": ""},
        "tool_calls": {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def call_id(position: int, index: int) -> str:
    """Name a call by its message's place in the chat. Mistral's templates insist on nine letters or digits."""
    return f"c{position:04}{index:04}"


class CallFormat:
    """transformers reads the calls where there is a `response_template`. Otherwise the template is given a call to
    write, and what it puts around the JSON shows the form."""

    def __init__(self, template: Template, response_template: dict[str, Any] | None = None, key: str = "") -> None:
        self._template, self._key = template, key
        self._given = response_template or getattr(template.tokenizer, "response_template", None)

    @property
    def is_known(self) -> bool:
        return self._reader is not None

    def require(self) -> None:
        if not self.is_known:
            raise UserError(
                f"{self._key}: the chat template writes a call as {self._example[1]!r}, which cannot be read back. "
                "Set this key to a response template for that form, as transformers' parse_response takes it."
            )

    def read(self, text: str, prompt: str, tools: list[Tool], position: int) -> Message:
        """The message at that position of a chat. If a call makes no sense, `malformed` says why."""
        assert self._reader
        try:
            message = self._reader(text, prompt, tools)
            functions = [_checked(call.get("function", call)) for call in message.get("tool_calls") or ()]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            return {"role": "assistant", "content": text, "malformed": str(error).partition("\n")[0][:200]}
        calls = [{"id": call_id(position, n), "type": "function", "function": f} for n, f in enumerate(functions)]
        return {"content": ""} | message | {"role": "assistant", "tool_calls": calls}

    def examples(self, tools: list[Tool], variables: Variables) -> list[str]:
        """Return replies that call these tools as the template writes it, and differ wherever real calls may."""

        def written(arguments: dict[str, str]) -> str:
            call = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": arguments}}
            return self._template.turn([_ASKED, _CALLED | {"tool_calls": [call]}], _TOOLS, variables)[1]

        with_arguments = [written({"at": "ARGUMENT"}), written({"by": "ARGUMENT"})]
        without_arguments = written({})
        replies = []
        for function in (tool["function"] for tool in tools):
            match function:
                case {"parameters": {"required": [_, *_]}}:
                    forms = with_arguments
                case _:
                    forms = [*with_arguments, without_arguments]
            replies += [form.replace("look", function["name"]) for form in forms]
        return replies

    @cached_property
    def closing_mark(self) -> str | None:
        """The tag that ends a call, such as `</tool_call>`. Bare JSON has none."""
        found = re.search(r"<[^<>]+>$", self._example[1].rstrip())
        return found[0] if found else None

    @cached_property
    def keeps_written_calls(self) -> bool:
        """Whether a turn can go back into the template as the text that was sampled, with its calls in it."""
        written = {"role": "assistant", "content": self._example[1]}
        with suppress(Exception):  # such as its refusal of a result without a call
            texts = {self._template.render([_ASKED, turn, _ANSWERED], _TOOLS, cue=True) for turn in (_CALLED, written)}
            return len(texts) == 1
        return False

    @cached_property
    def _example(self) -> tuple[str, str]:
        """A prompt, and a call as the model would write it, without the end of its turn."""
        prompt, reply = self._template.turn([_ASKED, _CALLED], _TOOLS)
        ends = (self._template.stop_text, self._template.tokenizer.eos_token)
        return prompt, reply[: min((reply.rfind(end) for end in ends if end and end in reply), default=None)]

    @cached_property
    def _reader(self) -> Reader | None:
        """The first that gets the example right."""
        prompt, written = self._example
        before, after = written.partition("{")[0], written.rpartition("}")[2]
        opener, closer = "".join(before.rstrip("[ \n").split()[-1:]), "".join(after.lstrip("] \n").split()[:1])
        by_marks = partial(_read_json, opener * (opener != "</think>"), closer)
        readers: list[Reader] = [by_marks, self._read_tags]
        if self._given and self._template.knows_tools:
            readers.insert(0, partial(self._read_with, self._given))
        for reader in readers:
            with suppress(Exception):
                calls = reader(written, prompt, _TOOLS)["tool_calls"]
                if [_checked(call.get("function", call)) for call in calls] == [_FUNCTION]:
                    return reader
        return None

    def _read_with(self, form: dict[str, Any], text: str, prompt: str, tools: list[Tool]) -> Message:
        return self._template.tokenizer.parse_response(text, form, prefix=prompt, tools=tools)

    def _read_tags(self, text: str, prompt: str, tools: list[Tool]) -> Message:
        thought, end, rest = text.rpartition("</think>")  # a call that is only thought of is not made
        message = self._read_with(_IN_TAGS, rest, str(_IN_TAGS["start_anchor"]), tools)
        if rest.count("<tool_call>") > len(message.get("tool_calls") or ()):
            raise ValueError("a call is <function=NAME>, its parameters, and </function>")
        return message | {"content": thought + end + message.get("content", "")}


def _read_json(opener: str, closer: str, text: str, prompt: str, tools: list[Tool]) -> Message:
    """Objects, or a list of them, after a mark. Without one, as in Llama's, a call is the whole reply."""
    thought, end, rest = text.rpartition("</think>")  # a call that is only thought of is not made
    if not opener:
        rest, opener = re.sub(r'^\s*(<\|python_tag\|>)?\s*(?=[\[{][^}]*"name")', "\0", rest), "\0"
    content, calls = thought + end, []
    while opener in rest:
        said, _, rest = rest.partition(opener)
        value, length = json.JSONDecoder(strict=False).raw_decode(rest := rest.lstrip())
        content, rest = content + said, rest[length:].lstrip().removeprefix(closer)
        calls += value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) for call in calls):
        raise ValueError("a call is an object with a name and arguments")
    return {"content": (content + rest).strip(), "tool_calls": calls}


def _checked(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments", function.get("parameters")) or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(function.get("name"), str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    json.dumps([function["name"], arguments], ensure_ascii=False).encode()  # half a character cannot be tokenised
    return {"name": function["name"], "arguments": arguments}

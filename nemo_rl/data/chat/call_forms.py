"""Readers of tool calls, made from the way in which a chat template writes a few examples.

Templates write a call in one of four ways, and differ only in the marks around its parts:

| Form                    | Example                                                   | Families                     |
|-------------------------|-----------------------------------------------------------|------------------------------|
| a JSON object           | `<tool_call>{"name": "f", "arguments": {"a": 1}}`         | Qwen, Llama, older Mistral   |
| a name, then an object  | `[TOOL_CALLS]f[ARGS]{"a": 1}`                             | Kimi, DeepSeek, Gemma 4      |
| a name, then tags       | `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value>` | GLM, Qwen3.5, Nemotron       |
| Python                  | `[f(a=1)]`                                                | LFM2, Llama 4                |

The marks are read off the examples. For all but the first form, they become a response template for transformers.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from nemo_rl.data.chat import probes
from nemo_rl.data.chat.atoms import Atoms, atoms, common_end, common_start, is_mark, pattern
from nemo_rl.data.task import Tool

ResponseTemplate = dict[str, Any]
Function = dict[str, Any]  # a call's `name` and `arguments`


class Calls(NamedTuple):
    """The tool calls that were read from a reply."""

    content: str  # the text around them
    functions: list[Function]
    other_fields: Mapping[str, Any] = MappingProxyType({})  # any others that a response template has read


# Reads what follows a reply's reasoning. It raises ValueError for a call that is malformed.
Reader = Callable[[str, list[Tool]], Calls]


@dataclass(frozen=True)
class Examples:
    """Calls as a template writes them, without reasoning or an end token. One that it refuses is empty."""

    one_call: str
    two_calls: str
    two_arguments: str


_NAME = r"(?P<name>[\w./-]+)(?![\w./-])"
_LONGEST_KEY = 200  # characters
_END = "\N{SYMBOL FOR END OF TEXT}"  # added to a reply: a call that is never closed swallows it
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""", re.DOTALL)
_ARGUMENTS = re.compile(rf"\{{\s*(?P<quote>\"?){probes.KEYS[0]}(?P=quote)\s*:\s*(?P<delimiter>\S*?){probes.VALUES[0]}")
# gpt-oss names the tool before or after the channel, and its template shows only one of the two.
_CHANNEL_CALL = {
    "open_pattern": (
        r"(?:<\|end\|>)?(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)?"
        rf" ?to=functions\.{_NAME}[^{{}}]{{0,200}}?<\|message\|>"
    ),
    "close_pattern": rf"(?<=\}})\s*+(?=<\|end\|>|<\|call\|>|{_END})",
    "content": "json",
}


def candidate_readers(examples: Examples, tokenizer: Any) -> Iterator[Reader]:
    """Yield readers that may fit the examples. The caller takes the first that reads them back."""
    text = examples.one_call
    if "<|channel|>" in text:
        yield partial(_read_named_calls, tokenizer, _CHANNEL_CALL)
    if reader := _object_reader(examples):
        yield reader
    if found := _ARGUMENTS.search(text):
        yield partial(_read_named_calls, tokenizer, _name_and_object_field(examples, found))
    if re.search(rf"{probes.NAMES[0]}\(\s*+{probes.KEYS[0]}=", text):
        yield _python_reader(text, tokenizer)
    elif probes.VALUES[1] in examples.two_arguments:
        yield partial(_read_named_calls, tokenizer, _name_and_tags_field(examples))


def read_with(tokenizer: Any, template: ResponseTemplate, text: str, tools: list[Tool]) -> Calls:
    """Read a reply with a response template of transformers."""
    message = tokenizer.parse_response(text, template, prefix="", tools=tools)
    calls = message.get("tool_calls") or []
    others = {key: value for key, value in message.items() if key not in ("role", "content", "tool_calls")}
    return Calls(message.get("content") or "", [call.get("function", call) for call in calls], others)


class _CallDelimiters(NamedTuple):
    """The patterns around each call, with those of the section that holds all calls as optional parts."""

    opening: str
    closing: str

    @classmethod
    def of(cls, head: Atoms, between: Atoms | None, tail: Atoms) -> "_CallDelimiters":
        """Make the patterns from what the template writes before the first call, between two, and after the last."""
        if between is None:
            return cls(pattern(head), pattern(tail))
        closing = common_start(between, tail)
        opening = common_end(between[len(closing) :], head)
        section_start = head[: len(head) - len(opening)]
        section_end = tail[len(closing) :]
        separator = between[len(closing) : len(between) - len(opening)]
        if not opening:  # the mark before the first call is all that there is to look for
            return cls(pattern(head), pattern(tail))
        before = "|".join(pattern(part) + r"\s*+" for part in (section_start, separator) if part)
        return cls(f"(?:{before})?{pattern(opening)}", pattern(closing) + rf"(?:\s*+{pattern(section_end)})?")


def _around_the_name(text: str) -> tuple[Atoms, str]:
    """Return what stands before the first call's name, and the text from there to the end."""
    before_key, key, after_key = text.partition(probes.KEYS[0])
    head, _, after_name = before_key.rpartition(probes.NAMES[0])
    return atoms(head), after_name + key + after_key


def _between_calls(examples: Examples) -> str | None:
    """Return the text from the first call's value to the second call's name."""
    after_value = examples.two_calls.partition(probes.VALUES[0])[2].partition(probes.KEYS[0])[0]
    between, name, _ = after_value.rpartition(probes.NAMES[1])
    return between if name else None


def _name_and_object_field(examples: Examples, found: re.Match[str]) -> dict[str, Any]:
    """Return the response template's field for calls that are a name and then a JSON object of arguments.

    `found` is where the example's arguments begin, and shows how its keys and strings are quoted.
    """
    head, rest = _around_the_name(examples.one_call)
    object_start = rest.rindex("{", 0, rest.index(probes.KEYS[0]))
    before_object = atoms(rest[:object_start])
    after_value = rest.partition(probes.VALUES[0])[2]
    tail = atoms(after_value.partition("}")[2])
    between = _between_calls(examples)
    between_calls = None if between is None else atoms(between.partition("}")[2])
    delimiters = _CallDelimiters.of(head, between_calls, tail)
    # Where nothing closes a call, as in Mistral's form, it ends at the next one or with the reply.
    closing = delimiters.closing if tail else f"(?={delimiters.opening}|{_END})"
    dialect: dict[str, Any] = {"unquoted_keys": not found["quote"]}
    if found["delimiter"] != '"':
        dialect["string_delims"] = [[found["delimiter"], found["delimiter"]]]
    return {
        "open_pattern": rf"{delimiters.opening}\s*+{_NAME}\s*+{pattern(before_object)}\s*+(?=\{{)",
        "close_pattern": rf"(?<=\}})\s*+{closing}",
        "content": "json",
        "content_args": dialect,
    }


def _name_and_tags_field(examples: Examples) -> dict[str, Any]:
    """Return the response template's field for calls that are a name and then tags around each key and value."""
    first_key, second_key = probes.KEYS
    first_value, second_value = probes.VALUES

    # The example reads: head NAME name_end key_start KEY before_value VALUE value_end separator key_start KEY ...
    head, rest = _around_the_name(examples.two_arguments)
    before_key, _, rest = rest.partition(first_key)
    before_value, _, rest = rest.partition(first_value)
    between_arguments = atoms(rest.partition(second_key)[0])
    after_values = rest.partition(second_value)[2]
    value_end = common_start(between_arguments, atoms(after_values))
    key_start = common_end(between_arguments[len(value_end) :], atoms(before_key))
    name_end = atoms(before_key)[: len(atoms(before_key)) - len(key_start)]

    between = _between_calls(examples)
    between_calls = None if between is None else atoms(between)[len(value_end) :]
    delimiters = _CallDelimiters.of(head, between_calls, atoms(after_values)[len(value_end) :])
    # Some forms state the value's type between the key and the value.
    key_end = _any_type(before_value)
    # Only the line break that the template puts around a value is not part of it.
    padding = r"\n?" if before_value.endswith("\n") else ""
    separator = pattern(between_arguments[len(value_end) : len(between_arguments) - len(key_start)])
    # Each argument begins where the last has ended. Other text gets the empty key, so that it is not passed over.
    argument = (
        rf"\G\s*+(?:(?:{separator}\s*+)?{pattern(key_start)}\s*+(?P<key>[^<>\"\n]{{1,{_LONGEST_KEY}}}?)\s*+{key_end}"
        rf"{padding}(?P<value>.*?){padding}{pattern(value_end)}(?=\s*+(?:{separator}\s*+{pattern(key_start)}|\Z))"
        r"|(?P<key>)(?P<value>.+))"
    )
    what_follows = rf"(?=\s*+(?:{pattern(key_start)}|{delimiters.closing}))"
    return {
        "open_pattern": rf"{delimiters.opening}\s*+{_NAME}\s*+{pattern(name_end)}{what_follows}",
        "close_pattern": delimiters.closing,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
    }


def _any_type(before_value: str) -> str:
    """Return a pattern for the text between a key and its value, with any word in an attribute such as `type="…"`."""
    pieces = re.split(r'(?<==")\w+(?=")', before_value)
    return r"\w+".join(pattern(atoms(piece)) for piece in pieces)


def _read_named_calls(tokenizer: Any, field: dict[str, Any], text: str, tools: list[Tool]) -> Calls:
    """Read the calls in a reply with a response template that has this field for them."""
    transform = {"function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "content": {"content": "text", "content_args": {"strip": False}, "repeats": True, "join": ""},
        "tool_calls": field | {"repeats": True, "transform": transform},
    }
    calls = read_with(tokenizer, {"start_anchor": _END, "fields": fields}, text + _END, tools)
    if not calls.content.endswith(_END):
        raise ValueError("the call is not closed")
    for function in calls.functions:
        if field["content"] == "xml-inline" and "" in function["arguments"]:
            raise ValueError(f"this is not a whole argument: {function['arguments']['']!r:.60}")
        _parse_python_values(function, tools)
    return calls._replace(content=calls.content.removesuffix(_END))


def _parse_python_values(function: Function, tools: list[Tool]) -> None:
    """Parse the lists and objects that a template such as Qwen3-Coder's prints as Python does, and not as JSON."""
    schemas = (tool["function"] for tool in tools if tool["function"]["name"] == function["name"])
    schema: dict[str, Any] = next(schemas, {})
    properties = (schema.get("parameters") or {}).get("properties") or {}
    for key, value in function["arguments"].items():
        if isinstance(value, str) and properties.get(key, {}).get("type") in ("array", "object"):
            with suppress(ValueError, SyntaxError, MemoryError):
                function["arguments"][key] = ast.literal_eval(value.strip())


def _python_reader(example: str, tokenizer: Any) -> Reader:
    """Return a reader of calls that are written as Python, between the marks that the example has around them."""
    head = atoms(example.partition(probes.NAMES[0])[0].rstrip().removesuffix("["))
    tail = atoms(example.rpartition(")")[2].lstrip().removeprefix("]"))
    # Without a mark, a call is the whole reply.
    opening = pattern(head) if head else r"\A\s*+(?:<\|python_(?:start|tag)\|>)?(?=\[\s*+[\w.-]+\()"
    closing = pattern(tail) if tail else r"(?:<\|python_end\|>\s*+)?\Z"
    section = re.compile(rf"{opening}(.*?)(?:{closing}|(?P<unclosed>\Z))", re.DOTALL)
    template = {"start_anchor": _END, "fields": {"tool_calls": {"content": "python-call-list"}}}

    def read(text: str, tools: list[Tool]) -> Calls:
        functions = []
        for found in section.finditer(text):
            if found["unclosed"] is not None:
                raise ValueError("the call is not closed")
            # Templates write a string's line breaks as they are.
            written = _STRING.sub(lambda string: string[0].replace("\n", r"\n"), found[1].strip())
            listed = written if written.startswith("[") else f"[{','.join(written.splitlines())}]"
            functions += read_with(tokenizer, template, listed, tools).functions
        return Calls(section.sub("", text), functions)

    return read


def _object_reader(examples: Examples) -> Reader | None:
    """Return a reader of calls that are JSON objects, or None if the template writes them in another form.

    transformers' parser would end such a call at a closing mark within an argument, and needs a mark to begin one.
    """
    spans = _objects_in(examples.one_call)
    if not spans:
        return None
    start, end = spans[0]
    text = examples.one_call
    keys = _keys_of(json.loads(text[start:end]))
    head = atoms(text[:start].rstrip().removesuffix("["))
    tail = atoms(text[end:].lstrip().removeprefix("]"))
    between = None
    two_spans = _objects_in(examples.two_calls)
    if len(two_spans) == 2:
        (_, first_end), (second_start, _) = two_spans
        between = atoms(examples.two_calls[first_end:second_start])
    # Without a mark, as in Llama's form, a call is the whole reply.
    opening = pattern(head) if head else rf'\A\s*+(?:<\|python_tag\|>)?\s*+(?=[\[{{][^}}]*"{keys.name}")'
    following = rf"\s*+(?:{pattern(between or [])}|[,;])\s*+(?=\{{)"
    closing = ""  # each part of it is optional, since the JSON itself shows where a call ends
    for atom in tail:
        if is_mark(atom) or len(tail) > 1:
            closing += rf"(?:\s*+{pattern([atom])})?"
    return partial(_read_objects, keys, re.compile(opening), re.compile(following), re.compile(closing))


class _JsonKeys(NamedTuple):
    """Where a JSON call has its parts. Both are None for the form `{NAME: ARGUMENTS}`."""

    name: str | None
    arguments: str | None

    def function(self, call: Any) -> Function:
        """Return the `name` and the `arguments` of a call in this form."""
        if not isinstance(call, dict):
            raise ValueError("a call is an object with a name and arguments")
        if self.name is None:
            ((name, arguments),) = call.items()
            return {"name": name, "arguments": arguments}
        given = (call[key] for key in (self.arguments, "arguments", "parameters") if key in call)
        return {"name": call.get(self.name), "arguments": next(given, None)}


def _keys_of(call: dict[str, Any]) -> _JsonKeys:
    """Return the keys under which the template has written the probe's name and its arguments."""
    name = next((key for key, value in call.items() if value == probes.NAMES[0]), None)
    arguments = next((key for key, value in call.items() if probes.VALUES[0] in str(value)), None)
    return _JsonKeys(name, arguments if name else None)


def _objects_in(example: str) -> list[tuple[int, int]]:
    """Return where an example has JSON objects that hold both a call's name and its value."""
    spans: list[tuple[int, int]] = []
    for brace in re.finditer(r"\{", example):
        if spans and brace.start() < spans[-1][1]:
            continue
        try:
            _, end = json.JSONDecoder().raw_decode(example, brace.start())
        except ValueError:
            continue
        if any(name in example[brace.start() : end] for name in probes.NAMES):
            spans.append((brace.start(), end))
    return spans


def _read_objects(
    keys: _JsonKeys,
    opening: re.Pattern[str],
    following: re.Pattern[str],
    closing: re.Pattern[str],
    text: str,
    _: list[Tool],
) -> Calls:
    """Read the calls that are JSON objects. `following` matches what stands between two calls of one section."""
    decoder = json.JSONDecoder(strict=False)  # models write line breaks within strings
    content = ""
    functions = []
    position = 0
    while found := opening.search(text, position):
        content += text[position : found.start()]
        while found:
            start = len(text) - len(text[found.end() :].lstrip())
            value, position = decoder.raw_decode(text, start)
            calls = value if isinstance(value, list) else [value]
            functions += [keys.function(call) for call in calls]
            found = following.match(text, position)
        if closed := closing.match(text, position):
            position = closed.end()
    return Calls(content + text[position:], functions)

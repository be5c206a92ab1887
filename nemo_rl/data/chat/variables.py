"""The variables that a caller may give a chat template, such as `enable_thinking`."""

import inspect
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import nodes

Variables = dict[str, Any]

_JINJA = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own, which Jinja cannot parse
# Jinja or transformers gives these to every template.
_BUILT_IN = {"messages", "conversations", "raise_exception", "strftime_now", "self", "loop", "caller", "varargs"}


def settable_variables(tokenizer: Any, *, with_tools: bool) -> set[str]:
    """Return the names of the template's own options, which a request may set.

    Nothing that holds the chat, the tools or a special token is among them, and no argument of `apply_chat_template`.
    """
    names = _inputs(_source(tokenizer, with_tools)) - _reserved(tokenizer)
    # Llama's `custom_tools` replaces the tools, and its `builtin_tools` adds to them.
    return {name for name in names if not name.endswith("tools")}


def row_variables(tokenizer: Any, *, with_tools: bool) -> set[str]:
    """Return the names that a row of data may set. Unlike a request, it may bring `documents` or `xml_tools`."""
    return set(_names_read(_source(tokenizer, with_tools)) - (_reserved(tokenizer) - {"documents"}))


def _source(tokenizer: Any, with_tools: bool) -> str:
    """Return the template. A tokenizer may have a second one for chats with tools."""
    return tokenizer.get_chat_template(tools=[] if with_tools else None)


def _reserved(tokenizer: Any) -> set[str]:
    """Return the names that Jinja, transformers or the tokenizer gives a value."""
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters
    return {*_BUILT_IN, *arguments, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *tokenizer.special_tokens_map}


@lru_cache(maxsize=8)
def _inputs(source: str) -> frozenset[str]:
    """Return the names that a template reads before it assigns them. Any other is a local variable."""
    first_use: dict[str, str] = {}
    for name, use in _uses(_parse(source)):
        first_use.setdefault(name, use)
    return frozenset(name for name in _names_read(source) if first_use[name] == "load")


@lru_cache(maxsize=8)
def _names_read(source: str) -> frozenset[str]:
    """Return all names that a template reads. One that it assigns in only some cases may be an input too."""
    return frozenset(name for name, use in _uses(_parse(source)) if use == "load" and name not in _JINJA.globals)


def _parse(source: str) -> nodes.Template:
    return _JINJA.parse(_GENERATION_TAG.sub("", source))


def _uses(node: nodes.Node) -> Iterator[tuple[str, str]]:
    """Yield each name under a node in the order of evaluation, with "load" where it is read."""
    if isinstance(node, nodes.Name):
        yield node.name, node.ctx
    if isinstance(node, nodes.Macro):
        yield node.name, "store"
    children = [node.node, node.target] if isinstance(node, nodes.Assign) else node.iter_child_nodes()
    for child in children:
        yield from _uses(child)

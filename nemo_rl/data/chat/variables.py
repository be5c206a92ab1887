"""The variables that a caller may give a chat template, such as `enable_thinking`."""

import inspect
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import nodes

Variables = dict[str, Any]

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own, which Jinja cannot parse
# Jinja or transformers gives these to every template.
_BUILT_IN = {"messages", "conversations", "raise_exception", "strftime_now", "self", "loop", "caller", "varargs"}


def settable_variables(tokenizer: Any, *, with_tools: bool) -> set[str]:
    """Return the names of the template's own options.

    Nothing that holds the chat, the tools or a special token is among them, and no argument of `apply_chat_template`.
    """
    # A tokenizer may have a second template for chats with tools.
    source = tokenizer.get_chat_template(tools=[] if with_tools else None)
    reserved = {*_BUILT_IN, *inspect.signature(tokenizer.apply_chat_template).parameters}
    reserved |= {*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *tokenizer.special_tokens_map}
    # Llama's `custom_tools` replaces the tools, and its `builtin_tools` adds to them.
    return {name for name in _inputs(source) - reserved if not name.endswith("tools")}


@lru_cache(maxsize=8)
def _inputs(source: str) -> frozenset[str]:
    """Return the names that a template reads before it assigns them. Any other is a local variable."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    first_use: dict[str, str] = {}
    for name, use in _uses(environment.parse(_GENERATION_TAG.sub("", source))):
        first_use.setdefault(name, use)
    return frozenset(name for name, use in first_use.items() if use == "load" and name not in environment.globals)


def _uses(node: nodes.Node) -> Iterator[tuple[str, str]]:
    """Yield each name under a node in the order of evaluation, with "load" where it is read."""
    if isinstance(node, nodes.Name):
        yield node.name, node.ctx
    if isinstance(node, nodes.Macro):
        yield node.name, "store"
    children = [node.node, node.target] if isinstance(node, nodes.Assign) else node.iter_child_nodes()
    for child in children:
        yield from _uses(child)

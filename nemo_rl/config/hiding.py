"""A config as it is saved and printed: `${oc.env:...}` for what came from the environment, `<hidden>` for secrets."""

import os
import re
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from nemo_rl.config.credentials import (
    HIDDEN,
    Secrecy,
    credential_spans,
    looks_generated,
    secrecy_of,
    without_credentials,
)
from nemo_rl.config.expressions import Expressions, KeyPath, escaped, expression_at
from nemo_rl.config.masking import add_mask, is_distinctive

_DEFAULT = re.compile(r"(\$\{oc\.env:\s*+\w++\s*+,\s*+)([^{}]*+)\}")
_NO_DEFAULT = ("null", "", "''", '""')

RequestSession = Callable[[Any, KeyPath, Secrecy], Any]


def as_saved(config: BaseModel, expressions: Expressions) -> dict[str, Any]:
    """Return a config's tree for a file or a screen. It loads again, once any `<hidden>` is filled in."""

    def show(value: Any, path: KeyPath, secrecy: Secrecy) -> Any:
        if path in expressions:
            return hide_in_expression(expressions[path].text, secrecy)
        shown = to_jsonable_python(_hide(value, secrecy))
        return escaped(shown) if isinstance(shown, str) else shown

    return _map_values(config, show, stop_at=expressions)


def as_compared(config: BaseModel, expressions: Expressions) -> dict[str, Any]:
    """Return a config's tree of real values, with `<hidden>` for the credentials, whose change alters no result."""

    def compare(value: Any, path: KeyPath, secrecy: Secrecy) -> Any:
        if _is_credential(value, path, secrecy, expressions):
            return HIDDEN
        return to_jsonable_python(_hide(value, Secrecy.PUBLIC))

    return _map_values(config, compare)


def hide_secrets(value: Any, name: str = "") -> Any:
    """Return a value that goes by `name`, with `<hidden>` for what its names or its form mark as secret."""
    return _map_values(value, lambda leaf, _, secrecy: _hide(leaf, secrecy), path=(name,), secrecy=secrecy_of(name))


def hide_secrets_around_expressions(value: Any, name: str = "") -> Any:
    """Like `hide_secrets`, for a value whose texts may hold `${...}`, which are kept."""

    def hide(leaf: Any, _: KeyPath, secrecy: Secrecy) -> Any:
        if isinstance(leaf, str) and re.search(r"(?<!\\)\$\{", leaf):
            return hide_in_expression(leaf, secrecy)
        return _hide(leaf, secrecy)

    return _map_values(value, hide, path=(name,), secrecy=secrecy_of(name))


def hide_in_expression(text: str, secrecy: Secrecy = Secrecy.PUBLIC) -> str:
    """Hide the credentials that are written out beside a `${...}`, or as a variable's default."""
    pieces, position = [], 0
    blanked = _blank_interpolations(text)
    for start, end in credential_spans(blanked):
        is_interpolated = "\0" in blanked[start:end]
        pieces.append(_hide_defaults(text[position:start], secrecy))
        pieces.append(_hide_defaults(text[start:end], Secrecy.CREDENTIAL) if is_interpolated else HIDDEN)
        position = end
    return "".join(pieces) + _hide_defaults(text[position:], secrecy)


def was_hidden(value: Any) -> bool:
    """Whether a value has `<hidden>` where a secret stood. A prompt may well have that word elsewhere."""
    if isinstance(value, dict):
        return any(map(was_hidden, value.values()))
    if isinstance(value, list):
        return any(map(was_hidden, value))
    if not isinstance(value, str) or HIDDEN not in value:
        return False
    return value == HIDDEN or any(value[start:end] == HIDDEN for start, end in credential_spans(value))


def protect(config: BaseModel, expressions: Expressions) -> Expressions:
    """Have a config's secrets masked in all text, and return the expressions to save in place of their values.

    Those are the ones that read the environment, or that repeat a secret of another key.
    """
    credentials: set[str] = set()
    texts: dict[KeyPath, str] = {}

    def note(value: Any, path: KeyPath, secrecy: Secrecy) -> None:
        if not isinstance(value, str):
            return
        texts[path] = value
        credentials.update(value[start:end] for start, end in credential_spans(value))
        if _is_credential(value, path, secrecy, expressions):
            credentials.add(value)
        if expression := expression_at(expressions, path):
            for name in expression.variables:
                if value in os.environ.get(name, ""):  # it may be one item of what `oc.decode` made of the variable
                    add_mask(value, f"${{oc.env:{name}}}", is_credential=value in credentials)

    _map_values(config, note)
    for credential in credentials:
        add_mask(credential, HIDDEN, is_credential=True)
    distinctive = list(filter(is_distinctive, credentials))
    return {
        path: expression
        for path, expression in expressions.items()
        if expression.variables or any(credential in texts.get(path, "") for credential in distinctive)
    }


def _map_values(
    value: Any,
    visit: RequestSession,
    *,
    path: KeyPath = (),
    secrecy: Secrecy = Secrecy.PUBLIC,
    stop_at: Expressions | None = None,
) -> Any:
    """Rebuild sections, dicts and lists as a plain tree, with what `visit` returns for each value in them."""

    def child(item: Any, name: Any, own: Secrecy) -> Any:
        return _map_values(item, visit, path=(*path, str(name)), secrecy=own, stop_at=stop_at)

    if stop_at and path in stop_at:
        return visit(value, path, secrecy)
    if isinstance(value, BaseModel):
        # Our own options, such as `data.text_key`, are no secrets unless their name leaves no doubt.
        return {name: child(item, name, _unless_unclear(secrecy_of(name))) for name, item in value}
    if isinstance(value, dict) and _describes_a_format(path):
        return {name: child(item, name, Secrecy.PUBLIC) for name, item in value.items()}
    if isinstance(value, dict):
        return {name: child(item, name, secrecy_of(str(name), secrecy)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        if len(value) == 2 and path and path[-1].lower().endswith("auth"):  # a user and a password
            return [child(value[0], 0, Secrecy.PUBLIC), child(value[1], 1, secrecy)]
        return [child(item, index, secrecy) for index, item in enumerate(value)]
    return visit(value, path, secrecy)


def _describes_a_format(path: KeyPath) -> bool:
    """Whether a mapping is a tool's JSON schema or a response template, in which `password` only names a field."""
    is_arguments = any(name.endswith("kwargs") for name in path)
    return not is_arguments and ("parameters" in path or "response_template" in path)


def _unless_unclear(secrecy: Secrecy) -> Secrecy:
    return Secrecy.PUBLIC if secrecy is Secrecy.UNCLEAR else secrecy


def _can_be_secret(value: Any) -> bool:
    return not (value is None or value == "" or isinstance(value, bool))


def _hide(value: Any, secrecy: Secrecy) -> Any:
    if secrecy is not Secrecy.PUBLIC and _can_be_secret(value):
        return HIDDEN
    return without_credentials(value) if isinstance(value, str) else value


def _is_credential(value: Any, path: KeyPath, secrecy: Secrecy, expressions: Expressions) -> bool:
    if not _can_be_secret(value):
        return False
    if secrecy is Secrecy.CREDENTIAL or (secrecy is Secrecy.UNCLEAR and looks_generated(str(value))):
        return True
    expression = expression_at(expressions, path)
    variables = expression.variables if expression else ()
    return any(_names_a_credential(name) and os.environ.get(name) == value for name in variables)


def _names_a_credential(variable: str) -> bool:
    return variable != "PWD" and secrecy_of(variable) is Secrecy.CREDENTIAL


def _hide_defaults(text: str, secrecy: Secrecy) -> str:
    def hide(match: re.Match[str]) -> str:
        opening, default = match[1], match[2].strip()
        is_secret = secrecy is not Secrecy.PUBLIC or credential_spans(default.strip("'\""))
        if is_secret and default not in _NO_DEFAULT:
            return f"{opening}'{HIDDEN}'}}"
        return match[0]

    return _DEFAULT.sub(hide, text)


def _blank_interpolations(text: str) -> str:
    """Overwrite each `${...}` with NULs, so that its `:` is not taken for the one before a password."""
    characters, depth = list(text), 0
    for index, character in enumerate(text):
        if text.startswith("${", index):
            depth += 1
        if depth:
            characters[index] = "\0"
            if character == "}":
                depth -= 1
    return "".join(characters)

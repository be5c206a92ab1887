"""Python objects in a config: functions, classes, data sets, models and tokenizers.

A config's fields hold only plain values, so that they can be printed, saved and compared. `load_config` therefore
replaces each object with a reference such as `<python function length_reward @3fa9c2d1>`, and the config keeps the
object alive. Whatever reads the key gets the object back from `resolve`.

The part after `@` means something only in this process. It is left out when a config is saved or compared.
"""

import re
import secrets
from functools import partial
from typing import Any, Literal, Self
from weakref import WeakValueDictionary

from nemo_rl.errors import UserError

Kind = Literal["function", "class", "data", "model", "tokenizer"]

CODE_REFERENCE = r"<python (?:function|class) \w+(?: @[0-9a-f]{8})?>"
# A reward model is written `model:NAME`.
_REFERENCE = re.compile(
    r"(?P<prefix>model:)?<python (?P<kind>function|class|data|model|tokenizer) (?P<name>\w+)(?P<id> @[0-9a-f]{8})?>"
)


class PythonObject:
    """An object that was given to `load_config`. Its reference resolves for as long as some config holds this."""

    def __init__(self, value: Any, kind: Kind) -> None:
        self.value = value
        self.kind = kind
        self.name = name_of(value)
        self.reference = f"<python {kind} {self.name} @{secrets.token_hex(4)}>"
        # For a model: the value of `policy.tokenizer_name`, because a loaded model does not carry a tokenizer.
        self.tokenizer_name: str | None = None
        _alive[self.reference] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A function that mentions the config must not take the model and the data along to its worker.
        return {"reference": self.reference}


_alive: WeakValueDictionary[str, PythonObject] = WeakValueDictionary()


def name_of(value: Any) -> str:
    """Return a short name for an object. Unlike its `repr`, this never shows a value that the object holds."""
    while isinstance(value, partial) and not hasattr(value, "__name__"):
        value = value.func
    name = getattr(value, "__name__", None) if callable(value) else None
    if not isinstance(name, str):
        name = type(value).__name__
    return re.sub(r"\W+", "_", name).strip("_") or "unnamed"


def is_reference(value: Any) -> bool:
    """Whether a value of a config stands for a Python object."""
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def kind_of(reference: str) -> str | None:
    """Return which kind of object a reference stands for, or None for any other text."""
    match = _REFERENCE.fullmatch(reference)
    return match["kind"] if match else None


def find(reference: str) -> PythonObject | None:
    """Return the object behind a reference, or None if this process does not have it."""
    return _alive.get(reference.removeprefix("model:"))


def resolve(reference: str) -> PythonObject:
    """Return the object behind a reference."""
    found = find(reference)
    if found is None:
        raise UserError(f"{readable(reference)} is not in this process. Give the object to load_config again.")
    return found


def readable(text: str) -> str:
    """Return a reference as it is saved and shown, which is the same in every process. Other text is unchanged."""
    match = _REFERENCE.fullmatch(text)
    if not match:
        return text
    return f"{match['prefix'] or ''}<python {match['kind']} {match['name']}>"


def with_readable_references(tree: Any) -> Any:
    """Apply `readable` to every text in a tree of dicts and lists."""
    if isinstance(tree, dict):
        return {key: with_readable_references(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [with_readable_references(value) for value in tree]
    return readable(tree) if isinstance(tree, str) else tree


def short_name(text: str) -> str:
    """Return the object's name in a reference. Other text is unchanged."""
    match = _REFERENCE.fullmatch(text)
    return match["name"] if match else text


def is_instance_of(value: Any, package: str, *class_names: str) -> bool:
    """Do what `isinstance` does for a class of another package, without the seconds that importing it takes."""
    return any(
        base.__name__ in class_names and base.__module__.partition(".")[0] == package for base in type(value).__mro__
    )

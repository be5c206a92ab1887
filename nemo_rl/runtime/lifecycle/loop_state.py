"""`run.state`: what a user's loop keeps from step to step. A checkpoint holds it as JSON and safetensors."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError

_TREE = "loop_state.json"
_TENSORS = "loop_state.safetensors"
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}


class StateSnapshot:
    """A copy of the state as it is now. What a checkpoint cannot hold is refused at the first step that has it."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._tree = self._encode(state, "run.state") if state else None

    def save(self, folder: Path) -> None:
        if self._tree:
            (folder / _TREE).write_text(json.dumps(self._tree), encoding="utf-8")
            save_file(self._tensors, folder / _TENSORS)

    def _encode(self, value: Any, name: str) -> Any:
        """Return a value as JSON, in which a container is `[kind, contents]`. `name` says where it is in the state."""
        kind = type(value)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if kind is Tensor:
            key = str(len(self._tensors))
            self._tensors[key] = value.detach().to("cpu", copy=True).contiguous()
            return ["tensor", key]
        if kind is Batch:
            fields: tuple[Any, ...] = (value.lengths, dict(value.columns), value.scalars, {}, value.kept_tokens)
            if value.hints:
                fields += (list(map(tuple, value.hints)),)
            return ["batch", self._encode(fields, name)]
        if kind is dict:
            items = [
                [self._encode(key, f"a key of {name}"), self._encode(value[key], f"{name}[{key!r}]")] for key in value
            ]
            return ["dict", items]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, [self._encode(item, f"an item of {name}") for item in value]]
        raise UserError(
            f"{name} is a {kind.__module__}.{kind.__qualname__}, which a checkpoint cannot hold. It holds numbers, "
            "text, tensors and batches, and plain dicts, lists, tuples and sets of those."
        )


def load_state(folder: Path) -> dict[str, Any]:
    """Read the state in a checkpoint, which has none if its loop kept none."""
    if not (folder / _TREE).exists():
        return {}
    return _decode(json.loads((folder / _TREE).read_bytes()), load_file(folder / _TENSORS))


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, list):
        return value
    kind, contents = value
    if kind == "tensor":
        return tensors[contents].clone()  # not a view of a file that will be removed
    if kind == "batch":
        return Batch(*_decode(contents, tensors))
    if kind == "dict":
        return {_decode(key, tensors): _decode(item, tensors) for key, item in contents}
    return _COLLECTIONS[kind](_decode(item, tensors) for item in contents)

"""From a server's observation to the text that the policy sees."""

import json
from collections.abc import Sequence
from typing import Any

from nemo_rl.environments.openenv.actions import Json


def observation_text(observation: Json, keys: Sequence[str] | None) -> str:
    """Return a lone text as it is, and otherwise a line for each field that is not empty."""
    if keys:
        fields = {key: _find(observation, key) for key in keys}
    else:
        # Servers keep their notes in `metadata`, which may hold the answer. Some have no other field, though.
        fields = {name: value for name, value in observation.items() if name != "metadata"}
        fields = fields or observation.get("metadata") or {}
    shown = {name: value for name, value in fields.items() if value not in (None, "", [], {})}
    if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
        return text
    return "\n".join(f"{name}: {_as_text(value)}" for name, value in shown.items())


def tool_result_text(observation: Json, keys: Sequence[str] | None) -> str:
    """Return what a tool has answered, or its error. A server may also answer a call with any other observation."""
    match observation:
        case {"tool_name": _, "error": {"message": message}}:
            return f"Error: {message}"
        case {"tool_name": _, "result": {"content": [_, *_] as parts}} if all(isinstance(part, dict) for part in parts):
            return "\n".join(part.get("text", f"[{part.get('type')}]") for part in parts)
        case {"tool_name": _, "result": {"content": [], "data": result}} | {"tool_name": _, "result": result}:
            return _as_text(result)
    return observation_text(observation, keys)


def _find(value: Any, key: str) -> Any:
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

"""From the policy's reply to an action of the server's schema."""

import json
from contextlib import suppress
from typing import Any

from nemo_rl.environments.standard.reading import last_block

Json = dict[str, Any]

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")  # the titles under which a server takes tool calls


class MalformedAction(Exception):
    """The policy's reply is no action."""


class ActionForm:
    """How a reply becomes an action: it is the value of the only field that is needed, or else a JSON object."""

    def __init__(self, schema: Json) -> None:
        self.takes_calls = schema.get("title") in _MCP_ACTIONS
        self._definitions = schema.get("$defs", {})
        # Every action has `metadata`, which is for programs.
        self.fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self._required = schema.get("required", [])
        needed = self._required or list(self.fields)
        self._only_field = needed[0] if len(needed) == 1 else None

    @property
    def instruction(self) -> str | None:
        """What the policy is told about its reply. Free text needs no explanation."""
        if self._is_text:
            return None
        if self._only_field:
            ask = f"Reply with only your `{self._only_field}`, which must fit this JSON schema"
            schema = self._resolved(self.fields[self._only_field])
        else:
            ask = "Reply with your action, as a JSON object that fits this schema"
            schema = {"type": "object", "properties": self.fields, "required": self._required}
        if "$ref" in json.dumps(schema):
            schema = schema | {"$defs": self._definitions}
        return f"{ask}: {json.dumps(schema, ensure_ascii=False)}"

    def read(self, reply: str) -> Json:
        """Return the action that a reply states. Whether its values fit the schema is for the server to say."""
        name = self._only_field
        if name and self._is_text:
            code = last_block(reply, "python", "py") if name == "code" else None
            return {name: code or reply.strip()}
        text = (last_block(reply, "json") or reply).strip()
        value = _parsed(text)
        if isinstance(value, dict) and value.keys() <= self.fields.keys():
            return value
        if name:
            is_a_word = self._resolved(self.fields[name]).get("type") == "string" and not isinstance(value, str)
            return {name: text if value is None or is_a_word else value}
        value = _last_object(text)
        if value is None or not value.keys() <= self.fields.keys():
            raise MalformedAction
        return value

    @property
    def _is_text(self) -> bool:
        """Whether the action is one field of free text."""
        if not self._only_field:
            return False
        field = self._resolved(self.fields[self._only_field])
        choices = [choice for choice in field.get("anyOf", [field]) if choice.get("type") != "null"]
        return all(choice.get("type") == "string" and "enum" not in choice for choice in choices)

    def _resolved(self, field: Json) -> Json:
        """Return a field's schema, with the definition that it refers to in place of the reference."""
        definition = self._definitions.get(field.get("$ref", "").rpartition("/")[2], {})
        return {key: value for key, value in (definition | field).items() if key not in ("$ref", "title")}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def _parsed(text: str) -> Any:
    """Return the JSON value that a text is, or None."""
    with suppress(ValueError, RecursionError):
        return _DECODER.decode(text)
    return None


def _last_object(text: str) -> Json | None:
    """Return the last JSON object in a text that is not inside another, even one that is broken."""
    found = None
    start = text.find("{")
    while start >= 0:
        try:
            found, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            found = None
            end = max(error.pos, start + 1)
        except (ValueError, RecursionError):
            return None
        start = text.find("{", end)
    return found

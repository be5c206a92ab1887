"""The format of a YAML file of tools."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from nemo_rl.config.section import Arguments, Section
from nemo_rl.config.services import Url


class ParameterConfig(Section):
    """One parameter of a tool."""

    name: str
    type: Literal["string", "number", "integer", "boolean", "array", "object"] = "string"
    description: str | None = None
    required: bool = True


class FunctionToolConfig(Section):
    """A Python function as a tool. What is not given here is read from its signature and docstring."""

    function: str
    kwargs: Arguments | None = None  # with these, `function` is called once, and returns the tool
    name: str | None = None
    description: str | None = None
    parameters: list[ParameterConfig] | dict[str, Any] | None = None

    @property
    def json_schema(self) -> dict[str, Any] | None:
        """The parameters as a JSON Schema, if they are given."""
        if not isinstance(self.parameters, list):
            return self.parameters
        each = {p.name: p.model_dump(include={"type", "description"}, exclude_none=True) for p in self.parameters}
        return {"type": "object", "properties": each, "required": [p.name for p in self.parameters if p.required]}


class McpServerConfig(Section):
    """An MCP server, reached at a URL or started with a command."""

    url: Url | None = None
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    command: str | None = None
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    type: Literal["stdio", "http", "streamable-http"] | None = None  # other clients' files have it

    @model_validator(mode="after")
    def _is_reached_one_way(self) -> Self:
        misplaced = (self.args or self.env) if self.url else self.headers
        if bool(self.url) == bool(self.command) or misplaced:
            raise ValueError("set url, with any headers, or command, with any args and env")
        return self


class ToolFileConfig(Section):
    """The contents of a YAML file of tools."""

    tools: list[FunctionToolConfig] = Field(default_factory=list)
    mcp_servers: dict[str, McpServerConfig] = Field(default_factory=dict, alias="mcpServers")

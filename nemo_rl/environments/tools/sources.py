"""From an entry of `tools` to the tools that it names."""

from collections.abc import Iterator
from pathlib import Path

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from nemo_rl.config.objects import is_reference
from nemo_rl.config.tools import FunctionToolConfig, McpServerConfig, ToolFileConfig
from nemo_rl.environments.services import Services
from nemo_rl.environments.tools.mcp import from_mcp
from nemo_rl.environments.tools.standard import Interpreter, calculator
from nemo_rl.environments.tools.tool import Tool, from_function
from nemo_rl.errors import UserError
from nemo_rl.user_code import PACKAGE, UserCode
from nemo_rl.user_options import has_var_kwargs, parameters, validated


def open_tools(name: str | FunctionToolConfig, services: Services, key: str) -> list[Tool]:
    """Return the tools that one entry of the list at the config's `key` stands for."""
    if isinstance(name, FunctionToolConfig):
        return [_from_entry(name, services, key)]
    if name == "calculator":
        return [from_function(calculator, services, key)]
    if name == "python":
        return [from_function(Interpreter(services.sandbox).python, services, key)]
    if name.startswith(("http://", "https://")):
        return from_mcp(McpServerConfig(url=name), services, key)
    if name.lower().endswith((".yaml", ".yml", ".json")):
        return list(_from_file(Path(name).expanduser(), services, key))
    if ".py:" in name or is_reference(name):
        return [_from_entry(FunctionToolConfig(function=name), services, key)]
    raise UserError(f"{key}: `{name}` is not calculator, python, PATH.py:NAME, a YAML file or an MCP server's URL")


def _from_file(path: Path, services: Services, key: str) -> Iterator[Tool]:
    """Yield the functions that a YAML file lists, and the tools of its MCP servers."""
    try:
        content = path.read_bytes()
        file = ToolFileConfig.model_validate(OmegaConf.to_object(OmegaConf.create(yaml.safe_load(content) or {})))
    except OSError as error:
        raise UserError(f"{key}: cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:  # without the line's text, which may hold a secret
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{key}: {path}{line} is not valid YAML") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{key}: {path}: {str(error).splitlines()[0]}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{key}: {path}: {'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}") from None
    if not (file.tools or file.mcp_servers):
        raise UserError(f"{key}: {path} has no `tools` and no `mcpServers`")
    for index, entry in enumerate(file.tools):
        function = entry.function if ":" in entry.function else f"{path.stem}.py:{entry.function}"
        if not function.startswith(PACKAGE):
            entry = entry.model_copy(update={"function": str(path.parent / Path(function).expanduser())})
        yield _from_entry(entry, services, f"{path}: tools.{index}")
    for name, server in file.mcp_servers.items():
        yield from from_mcp(server, services, f"{path}: mcpServers.{name}")


def _from_entry(entry: FunctionToolConfig, services: Services, key: str) -> Tool:
    """Make a tool of a function. The entry's name, description and parameters win over the function's own."""
    code = UserCode.read(entry.function, key)
    services.code.append(code)
    with code.blamed(key):
        function = code.load(afresh=False)
        if entry.kwargs is not None:  # then the function is a factory, which returns the tool
            function = function(**validated(function, entry.kwargs, f"{key}.kwargs", ()))
    tool = from_function(function, services, key)
    if tool.name == "<lambda>" and not entry.name:
        raise UserError(
            f"{key}: the policy calls a tool by its name, and a lambda has none. Write it with `def`, or give an entry "
            "with `function`, `name`, `description` and `parameters`."
        )

    if entry.json_schema:
        declared = entry.json_schema.get("properties", {}).keys()
        not_taken = set() if has_var_kwargs(function) else declared - tool.parameters["properties"].keys()
        not_declared = set(tool.parameters.get("required", ())) - declared
        if mismatched := [*not_taken, *not_declared]:
            raise UserError(f"{key}.parameters: `{mismatched[0]}` is in only one of this and {code}")
    else:
        for name, parameter in parameters(function).items():
            if parameter.annotation is parameter.empty and name != "task":
                raise UserError(f"{key}: the parameter `{name}` of {code} needs a type")
    return Tool(
        name=entry.name or tool.name,
        description=entry.description or tool.description,
        parameters=entry.json_schema or tool.parameters,
        run=tool.run,
    )

"""A tool, and how a typed function becomes one."""

import inspect
import json
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from nemo_rl.config.data import MediaConfig
from nemo_rl.config.objects import name_of
from nemo_rl.data.media_files import MediaReader, is_picture
from nemo_rl.data.task import Task
from nemo_rl.environments.clock import Clock, OutOfTime
from nemo_rl.environments.services import Services
from nemo_rl.errors import RunError, ServiceError, UserError
from nemo_rl.user_options import bound_keywords, has_var_kwargs, parameters, underlying

Json = dict[str, Any]


class ToolError(Exception):
    """A tool call went wrong. The policy gets the message as the call's result."""


class Tool(NamedTuple):
    """Something that the policy can call."""

    name: str
    description: str
    parameters: Json  # a JSON Schema
    run: Callable[[Json, Task], Awaitable[str]]

    @property
    def schema(self) -> Json:
        """The tool in OpenAI's form, which chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def from_function(function: Callable[..., Any], services: Services, key: str) -> Tool:
    """Make a tool of a typed function, method, partial or callable instance, which the config names at `key`.

    A parameter named `task` gets the episode's task, and the policy never sees it.
    """
    if not callable(function) or isinstance(function, type):
        kind = "a class" if isinstance(function, type) else "not callable"
        raise UserError(f"{key}: a tool is a function or a method, and `{name_of(function)}` is {kind}")
    # `name_of` would strip the underscores from a name such as `_search`.
    name = getattr(function, "__name__", None) or name_of(function)
    declared = parameters(function)
    visible = tuple(parameter for parameter in declared if parameter != "task")
    try:
        description, arguments_model, schema = _describe(underlying(function), visible, _docstring(function))
    except (NameError, PydanticUserError) as error:
        problem = str(error).partition("\n")[0]
        raise UserError(f"{key}: the parameters of `{name}` need types that JSON has: {problem}") from None

    async def run(arguments: Json, task: Task) -> str:
        given = _validated(arguments_model, arguments)
        if fixed := given.keys() & bound_keywords(function):  # which `**kwargs` would let through
            raise ToolError(f"{min(fixed)}: Extra inputs are not permitted")
        if "task" in declared:
            given["task"] = task
        seconds = services.options.tool_timeout
        try:
            async with Clock(seconds).running():
                result = await services.caller.call(function, **given)
        except OutOfTime:
            raise ToolError(f"the call took more than {seconds:g} seconds") from None
        except (ConnectionError, TimeoutError) as error:
            raise ServiceError(f"the tool `{name}` raised {type(error).__name__}: {error}") from error
        except (RunError, ToolError):
            raise
        except Exception as error:
            raise ToolError(f"{type(error).__name__}: {error}") from error
        return _as_observation(result, name)

    return Tool(name, description, schema, run)


def _docstring(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    if inspect.isroutine(function):
        return inspect.getdoc(function) or ""
    # A callable instance is described on its `__call__`, or else on its class.
    return inspect.cleandoc(underlying(function).__doc__ or type(function).__doc__ or "")


def _as_observation(result: Any, tool_name: str) -> str:
    """Return a tool's result as text, with a marker in the place of each picture."""
    parts = result if isinstance(result, list | tuple) else [result]
    if any(map(is_picture, parts)):
        reader = MediaReader(MediaConfig(), f"the tool `{tool_name}`")
        return "".join(reader.marker("image", part) if is_picture(part) else str(part) for part in parts)
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def _validated(arguments_model: type[BaseModel], arguments: Json) -> Json:
    """Return the policy's arguments, converted to their types."""
    try:
        values = arguments_model.model_validate(arguments)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()[:5]]
        raise ToolError("; ".join(problems)) from None
    named = {str(field.alias): getattr(values, name) for name, field in arguments_model.model_fields.items()}
    return (values.model_extra or {}) | named


@lru_cache(maxsize=1024)  # an environment's methods become tools anew in each episode
def _describe(
    function: Callable[..., Any], names: tuple[str, ...], docstring: str
) -> tuple[str, type[BaseModel], Json]:
    """Return a function's description, a model that checks the parameters of these `names`, and their JSON Schema."""
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    description, notes, _ = parse_google_format_docstring(docstring)
    types = get_type_hints(function, include_extras=True)
    declared = parameters(function)
    fields: dict[str, Any] = {}
    for name in names:
        default = ... if declared[name].default is inspect.Parameter.empty else declared[name].default
        note = {"description": notes[name]} if name in notes else {}
        # Under an alias, because pydantic keeps names such as `schema` and `json` for itself.
        fields[f"field_{name}"] = types.get(name, Any), Field(default, alias=name, **note)
    settings = ConfigDict(extra="allow" if has_var_kwargs(function) else "forbid", coerce_numbers_to_str=True)
    model = create_model(function.__name__, __config__=settings, **fields)
    schema = model.model_json_schema(schema_generator=_Untitled)
    schema = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
    return description or "", model, schema


class _Untitled(GenerateJsonSchema):
    """Leaves titles out of a schema. They would cost tokens in every prompt, and say nothing."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

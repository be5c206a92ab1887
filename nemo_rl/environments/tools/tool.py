"""A tool, and how a typed function becomes one."""

import inspect
import json
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, NamedTuple, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from nemo_rl.config.data import MediaConfig
from nemo_rl.data.media_files import MediaReader, is_picture
from nemo_rl.data.task import Task
from nemo_rl.environments.clock import Clock, OutOfTime
from nemo_rl.environments.services import Services
from nemo_rl.errors import RunError, ServiceError, UserError
from nemo_rl.user_options import parameters, takes_any

Json = dict[str, Any]


class ToolError(Exception):
    """A call went wrong, and the policy is told so."""


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Json  # a JSON Schema
    run: Callable[[Json, Task], Awaitable[str]]

    @property
    def schema(self) -> Json:
        own = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": own}


def from_function(function: Callable[..., Any], services: Services, key: str) -> Tool:
    """A parameter named `task` gets the episode's, and the policy never sees it."""
    if not inspect.isroutine(function):
        raise UserError(f"{key}: a tool is a function or a method, and {function!r:.80} is neither")
    try:
        description, model, schema = _describe(getattr(function, "__func__", function), inspect.ismethod(function))
    except (NameError, PydanticUserError) as error:
        problem = str(error).partition("\n")[0]
        raise UserError(f"{key}: the parameters of `{function.__name__}` need types that JSON has: {problem}") from None

    async def run(arguments: Json, task: Task) -> str:
        given = _validated(model, arguments) | ({"task": task} if "task" in parameters(function) else {})
        seconds = services.options.tool_timeout
        try:
            async with Clock(seconds).running():
                result = await services.caller.call(function, **given)
        except OutOfTime:
            raise ToolError(f"the call took more than {seconds:g} seconds") from None
        except (ConnectionError, TimeoutError) as error:
            raise ServiceError(f"the tool `{function.__name__}` raised {type(error).__name__}: {error}") from error
        except (RunError, ToolError):
            raise
        except Exception as error:
            raise ToolError(f"{type(error).__name__}: {error}") from error
        if any(map(is_picture, parts := result if isinstance(result, list | tuple) else [result])):
            reader = MediaReader(MediaConfig(), f"the tool `{function.__name__}`")
            return "".join(reader.marker("image", part) if is_picture(part) else str(part) for part in parts)
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    return Tool(function.__name__, description, schema, run)


def _validated(model: type[BaseModel], arguments: Json) -> Json:
    try:
        values = model.model_validate(arguments)
    except ValidationError as error:
        raise ToolError("; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])) from None
    named = {str(field.alias): getattr(values, name) for name, field in model.model_fields.items()}
    return (values.model_extra or {}) | named


@lru_cache(maxsize=1024)  # an environment's methods become tools anew in each episode
def _describe(function: Callable[..., Any], is_a_method: bool) -> tuple[str, type[BaseModel], Json]:
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    description, notes, _ = parse_google_format_docstring(inspect.getdoc(function) or "")
    types, fields = get_type_hints(function, include_extras=True), dict[str, Any]()
    for name, each in list(parameters(function).items())[is_a_method:]:
        if name != "task":
            default = ... if each.default is each.empty else each.default
            noted = {"description": notes[name]} if name in notes else {}
            # Under an alias, as pydantic keeps names such as `schema` and `json` for itself.
            fields[f"field_{name}"] = types.get(name, Any), Field(default, alias=name, **noted)
    settings = ConfigDict(extra="allow" if takes_any(function) else "forbid", coerce_numbers_to_str=True)
    model = create_model(function.__name__, __config__=settings, **fields)
    schema = model.model_json_schema(schema_generator=_Untitled)
    return description or "", model, {k: v for k, v in schema.items() if k not in ("title", "additionalProperties")}


class _Untitled(GenerateJsonSchema):
    """Titles would cost tokens in every prompt, and say nothing."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

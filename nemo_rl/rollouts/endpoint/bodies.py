"""The bodies of the endpoint's requests. A field that would have no effect is refused, and a null one is ignored."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import Sampling

MAX_CHOICES = 128  # in one request

_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Tokens = Annotated[list[NonNegativeInt], Field(min_length=1)]
# The fields that have the same name and meaning in a request and in `Sampling`.
_SAMPLING_FIELDS = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}


class ContextFull(UserError):
    """Raised when a prompt leaves too little of the model's context for its reply."""


class Fields(BaseModel):
    """A JSON object in a request, which is validated strictly."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


class ModelRequest(Fields):
    """What the requests of every route share."""

    model: str
    # Clients attach these for a provider's own records. None of them asks for another reply.
    user: str | None = None
    metadata: dict[str, Any] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False


class Body(ModelRequest):
    """The sampling fields that chat completions and text completions share."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=1e-6, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: dict[Literal["include_usage"], bool] = {}
    # These are not OpenAI's. They have vLLM's names.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=2)
    min_tokens: NonNegativeInt | None = None
    return_token_ids: bool = False

    @field_validator("temperature")
    @classmethod
    def _keeps_logits_finite(cls, value: float) -> float:
        if 0 < value < 0.01:
            raise ValueError("it must be 0 or at least 0.01")
        return value

    @property
    def stops(self) -> tuple[str, ...]:
        """The request's stop strings."""
        if isinstance(self.stop, str):
            return (self.stop,)
        return tuple(self.stop or ())

    @property
    def limit(self) -> int | None:
        """The most tokens that the request allows a reply, if it says."""
        return self.max_tokens

    def differences(self, run: Sampling) -> list[str]:
        """Return the names of the fields that ask to sample differently from the run."""
        expected = {name: getattr(run, name) for name in sorted(_SAMPLING_FIELDS)}
        expected |= {"top_k": run.top_k, "min_tokens": run.min_new_tokens, "seed": None}
        return [name for name, value in expected.items() if getattr(self, name) not in (None, value)]

    def sampling(self, run: Sampling, room: int, vocabulary: int) -> Sampling:
        """Return how to sample for this request. A field that it leaves out has the run's value.

        `room` is the number of tokens that the model's context has left after the prompt.
        """
        if max(self.limit or 1, self.min_tokens or 0) > room:
            raise ContextFull(f"the prompt leaves room for {max(room, 0)} tokens in the model's context")
        if self.limit and (self.min_tokens or 0) > self.limit:
            raise UserError("min_tokens: it cannot exceed max_tokens")
        changes = self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        if self.top_k is not None:
            changes["top_k"] = self.top_k if 0 < self.top_k < vocabulary else None
        if self.min_tokens is not None:
            changes["min_new_tokens"] = self.min_tokens
        if self.stop is not None:
            changes["stop_strings"] = self.stops
        limit = self.limit or min(max(run.max_new_tokens, self.min_tokens or 0), room)
        return replace(run, max_new_tokens=limit, **changes)


class JsonSchema(Fields):
    """The `json_schema` of a response format."""

    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    """A request's `response_format`: plain text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema needs a `json_schema`, and no other type takes one")
        return self

    @property
    def instruction(self) -> str | None:
        """What the policy is told about the form of its answer."""
        if self.json_schema:
            schema = json.dumps(self.json_schema.definition, ensure_ascii=False)
            ask = f"Give your final answer as JSON that fits this schema, and nothing else:\n{schema}"
            return f"{ask}\n{self.json_schema.description}".rstrip()
        if self.type == "json_object":
            return "Give your final answer as a JSON object, and nothing else."
        return None

    @property
    def wants_an_object(self) -> bool:
        """Whether the answer is an object with keys, whose opening can then be forced."""
        if self.json_schema:
            return bool(self.json_schema.definition.get("properties"))
        return self.type == "json_object"


class ChatBody(Body):
    """The body of a request to `/v1/chat/completions`."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: Literal[0] = 0
    response_format: ResponseFormat = ResponseFormat()
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}  # by vLLM's name

    @field_validator("tool_choice")
    @classmethod
    def _is_a_choice(cls, value: Any) -> Any:
        match value:
            case "auto" | "none" | "required":
                return value
            case {"type": "function", "function": {"name": str(name)}} if name:
                return value
        raise ValueError('it must be auto, none, required or {"type": "function", "function": {"name": NAME}}')

    @property
    def named_function(self) -> str | None:
        """The one function that `tool_choice` asks for, if it names one."""
        return self.tool_choice["function"]["name"] if isinstance(self.tool_choice, dict) else None

    @property
    def must_call(self) -> bool:
        """Whether the reply must be a tool call."""
        return self.tool_choice not in ("auto", "none")

    @property
    def allows_one_call(self) -> bool:
        """Whether the reply ends with its first call. In OpenAI's API a named function is called exactly once."""
        return bool(self.named_function) or not self.parallel_tool_calls

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def wants_tokens(self) -> bool:
        """Whether the client asks about each token, and not only for the text."""
        return self.logprobs or self.return_token_ids


class TextBody(Body):
    """The body of a request to `/v1/completions`."""

    prompt: str | _Tokens | Annotated[list[str] | list[_Tokens], Field(min_length=1, max_length=MAX_CHOICES)]
    logprobs: Literal[0] | None = None  # the count of alternatives to each token
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @property
    def wants_tokens(self) -> bool:
        """Whether the client asks about each token, and not only for the text."""
        return self.logprobs is not None or self.return_token_ids

    @property
    def prompts(self) -> list[Any]:
        """The request's prompts as a list. Each is a text or a list of tokens."""
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self.prompt]
        return list(self.prompt)

"""What a request may ask for. A field that would have no effect is refused, and a null one is not given."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import Sampling

MAX_CHOICES = 128  # in one request

_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Tokens = Annotated[list[NonNegativeInt], Field(min_length=1)]
_SHARED = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str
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
    user: str | None = None
    # Beyond OpenAI's, by vLLM's names.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=2)
    min_tokens: NonNegativeInt | None = None
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        return {name: value for name, value in body.items() if value is not None} if isinstance(body, dict) else body

    @field_validator("temperature")
    @classmethod
    def _keeps_logits_finite(cls, value: float) -> float:
        if 0 < value < 0.01:
            raise ValueError("it must be 0 or at least 0.01")
        return value

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def limit(self) -> int | None:
        return self.max_tokens

    def differences(self, run: Sampling) -> list[str]:
        """The fields that ask for other tokens than the run would sample."""
        own = {"top_k": run.top_k, "min_tokens": run.min_new_tokens, "seed": None}
        usual = {name: getattr(run, name) for name in sorted(_SHARED)} | own
        return [name for name, value in usual.items() if getattr(self, name) not in (None, value)]

    def sampling(self, run: Sampling, room: int, vocabulary: int) -> Sampling:
        """What is not given is as in training. `room` is the tokens that the context has left."""
        if max(self.limit or 1, self.min_tokens or 0) > room:
            raise UserError(f"the prompt leaves room for {max(room, 0)} tokens in the model's context")
        if self.limit and (self.min_tokens or 0) > self.limit:
            raise UserError("min_tokens: it cannot exceed max_tokens")
        changes = self.model_dump(include=_SHARED, exclude_none=True)
        if self.top_k is not None:
            changes["top_k"] = self.top_k if 0 < self.top_k < vocabulary else None
        if self.min_tokens is not None:
            changes["min_new_tokens"] = self.min_tokens
        if self.stop is not None:
            changes["stop_strings"] = self.stops
        limit = self.limit or min(max(run.max_new_tokens, self.min_tokens or 0), room)
        return replace(run, max_new_tokens=limit, **changes)


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: Literal[0] = 0
    response_format: dict[Literal["type"], Literal["text"]] = {}
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class TextBody(Body):
    prompt: str | _Tokens | Annotated[list[str] | list[_Tokens], Field(min_length=1, max_length=MAX_CHOICES)]
    logprobs: Literal[0] | None = None  # the count of alternatives to each token
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or its tokens."""
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else list(self.prompt)

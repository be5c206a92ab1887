"""Options of what environments call: servers, a sandbox, databases and search."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.section import Arguments, Location, Secret, Section


def _require_http(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("this must begin with http:// or https://")
    return url


Url = Annotated[Location, AfterValidator(_require_http)]


class RemoteConfig(Section):
    timeout: PositiveFloat = 60.0
    """Seconds for one attempt at a call to a judge, a simulated user, a retriever, SandboxFusion or an MCP server."""
    max_retries: NonNegativeInt = 5
    """Further attempts after a timeout, a lost connection, or the status 408, 429 or 5xx."""
    max_wait: PositiveFloat = 120.0
    """Longest pause between attempts, in seconds. A server whose `Retry-After` asks for more is not called again."""
    max_concurrent: PositiveInt = 32
    """Most open calls to each server."""


class SandboxConfig(Section):
    backend: Literal["auto", "unprotected"] = "auto"
    """`auto` is SandboxFusion if `url` is set, and else bubblewrap. `unprotected` runs the model's code as you, with
    your files and your network."""
    url: Url | None = None
    """A SandboxFusion server."""
    timeout: PositiveFloat = 10.0
    """Seconds for one program."""
    memory_mib: int = Field(1024, ge=64)
    """Memory for one program, with all its processes."""
    max_processes: PositiveInt = 32
    """Most processes and threads of one program, in bubblewrap."""
    max_output_bytes: PositiveInt = 1 << 20
    """A program that prints more is ended."""
    max_concurrent: PositiveInt | None = None
    """Most programs at a time on this machine. Null is its cores."""

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if self.url and self.backend == "unprotected":
            raise ValueError("set url or backend=unprotected, not both")
        return self


class ChatServerConfig(Section):
    url: Url | None = None
    """The base of an OpenAI-compatible API, such as `http://127.0.0.1:8000/v1`."""
    model: str | None = None
    """The model to ask there."""
    api_key: Secret | None = Field(None, repr=False)
    """Its key. `${oc.env:NAME}` reads it from the environment. It is never saved."""
    request: Arguments = Field(default_factory=dict)
    """More fields for each request, such as `temperature`."""

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.url and not self.model:
            raise ValueError("url needs a model")
        return self


class JudgeConfig(ChatServerConfig):
    prompt: str | None = Field(None, min_length=1)
    """What the judge is asked, with `{prompt}`, `{response}` and `{answer}` filled in. Its reply must end with
    `Score: NUMBER`. Null asks whether the response agrees with the answer, or how good it is if there is none."""


class UserConfig(ChatServerConfig):
    prompt: str = Field("You are a person who talks to an assistant. Once you have what you need, say only DONE.")
    """The system prompt of a user that a model at `url` plays. The user leaves by saying `DONE`."""
    function: str | None = None
    """A user that your function plays, as `PATH.py:NAME`."""
    kwargs: Arguments = Field(default_factory=dict)
    """That function's options."""

    @model_validator(mode="after")
    def _is_one_user(self) -> Self:
        if self.url and self.function:
            raise ValueError("set url or function, not both")
        return self


class CodeConfig(Section):
    partial_credit: bool = False
    """The reward is the share of the tests that pass. Otherwise it is 1 if all do."""


class SqlConfig(Section):
    db_path: str | None = None
    """A SQLite file, or a folder with a `DB_ID.sqlite` somewhere in it for each row's `db_id`."""
    timeout: PositiveFloat = 10.0
    """Seconds of processor time for one query."""
    max_rows_shown: PositiveInt = 20
    """Rows of a result that the policy sees."""
    show_schema: bool = True
    """Put the database's `CREATE` statements before the question."""


class SearchConfig(Section):
    corpus: Location | None = None
    """Documents to index with BM25: rows with `contents` or `text`, and perhaps `title`."""
    url: Url | None = None
    """In its place, a retrieval server that speaks Search-R1's protocol."""
    top_k: PositiveInt = 3
    """Documents for each query."""
    log_requests: bool = False
    """Log each query."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.corpus and self.url:
            raise ValueError("set corpus or url, not both")
        return self


class SkyRLGymConfig(Section):
    id: str | None = None
    """The skyrl-gym environment of rows that have no `env_class`."""
    configs: Arguments = Field(default_factory=dict)
    """Each environment's `env_config`, under its id."""

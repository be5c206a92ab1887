"""Options of what environments call: servers, a sandbox, databases and search."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.marks import BY_CONTENT, SAME_RESULT, UnusedIf, unused_when
from nemo_rl.config.section import Arguments, Location, Secret, Section


def _require_http(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("this must begin with http:// or https://")
    return url


Url = Annotated[Location, AfterValidator(_require_http)]


_NO_URL = unused_when("url", None)
_REMOTE_SANDBOX = UnusedIf("the sandbox is a server, which has its own limits", lambda run: run.section.url)


class RemoteConfig(Section):
    """Timeouts and retries for the servers that environments call."""

    timeout: PositiveFloat = 60.0
    """Seconds for one attempt at a call to a judge, a simulated user, a retriever, SandboxFusion, or an MCP or OpenEnv
    server."""
    max_retries: NonNegativeInt = 5
    """How many times a call is retried after a timeout, a lost connection, or the status 408, 429 or 5xx."""
    max_wait: PositiveFloat = 120.0
    """The longest pause between attempts, in seconds. A server whose `Retry-After` asks for more is not called
    again."""
    max_concurrent: PositiveInt = 32
    """The maximum number of open calls to each server, and of sessions on an OpenEnv server."""


class SandboxConfig(Section):
    """Where code that the model wrote is run, and its limits."""

    backend: Annotated[Literal["auto", "unprotected"], SAME_RESULT] = "auto"
    """`auto` is SandboxFusion if `url` is set, and bubblewrap otherwise. `unprotected` runs the model's code as your
    user, with access to your files and your network."""
    url: Annotated[Url | None, SAME_RESULT] = None
    """The URL of a SandboxFusion server."""
    timeout: PositiveFloat = 10.0
    """Seconds allowed for one program."""
    memory_mib: int = Field(1024, ge=64)
    """MiB of memory allowed for one program, including all its processes."""
    max_processes: Annotated[PositiveInt, _REMOTE_SANDBOX, unused_when("backend", "unprotected")] = 32
    """The maximum number of processes and threads of one program in bubblewrap."""
    max_output_bytes: PositiveInt = 1 << 20
    """A program that prints more bytes than this is killed."""
    max_concurrent: Annotated[PositiveInt | None, _REMOTE_SANDBOX, SAME_RESULT] = None
    """The maximum number of programs that run at a time on this machine. Null is the number of cores."""

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if self.url and self.backend == "unprotected":
            raise ValueError("set url or backend=unprotected, not both")
        return self


class ChatServerConfig(Section):
    """A model behind an OpenAI-compatible API."""

    url: Annotated[Url | None, SAME_RESULT] = None
    """The base URL of an OpenAI-compatible API, such as `http://127.0.0.1:8000/v1`."""
    model: Annotated[str | None, _NO_URL] = None
    """The name of the model on that server."""
    api_key: Annotated[Secret | None, _NO_URL, SAME_RESULT] = Field(None, repr=False)
    """The server's API key. `${oc.env:NAME}` reads it from the environment. It is never saved."""
    request: Annotated[Arguments, _NO_URL] = Field(default_factory=dict)
    """Extra fields for each request, such as `temperature`."""

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.url and not self.model:
            raise ValueError("url needs a model")
        return self


class JudgeConfig(ChatServerConfig):
    """The model that scores responses in the `judge` environment."""

    prompt: str | None = Field(None, min_length=1)
    """What the judge is asked, with `{prompt}`, `{response}` and `{answer}` filled in. Its reply must end with
    `Score: NUMBER`. Null asks whether the response agrees with the answer, or how good it is if there is none."""


class UserConfig(ChatServerConfig):
    """A simulated user who answers the policy: a model on a server, or a function."""

    prompt: Annotated[str, _NO_URL] = Field(
        "You are a person who talks to an assistant. Once you have what you need, say only DONE."
    )
    """The system prompt of the model that plays the user. The user ends the episode by saying `DONE`."""
    function: str | None = None
    """Your own function that plays the user, as `PATH.py:NAME`."""
    kwargs: Annotated[Arguments, unused_when("function", None)] = Field(default_factory=dict)
    """Keyword arguments for that function."""

    @model_validator(mode="after")
    def _is_one_user(self) -> Self:
        if self.url and self.function:
            raise ValueError("set url or function, not both")
        return self


class CodeConfig(Section):
    """Options of the `code` environment."""

    partial_credit: bool = False
    """Give the fraction of tests that pass as the reward. If false, the reward is 1 only if all pass."""


class SqlConfig(Section):
    """Options of the `sql` environment."""

    db_path: str | None = None
    """A SQLite file, or a folder with a `DB_ID.sqlite` somewhere in it for each row's `db_id`."""
    timeout: PositiveFloat = 10.0
    """Seconds of CPU time allowed for one query."""
    max_rows_shown: PositiveInt = 20
    """How many rows of a query's result the policy sees."""
    show_schema: bool = True
    """Put the database's `CREATE` statements before the question."""


class SearchConfig(Section):
    """The search tool of the `search` and `search_code` environments."""

    corpus: Location | None = None
    """Documents to index with BM25: rows with `contents` or `text`, and optionally `title`."""
    url: Annotated[Url | None, SAME_RESULT] = None
    """A retrieval server that speaks Search-R1's protocol, instead of `corpus`."""
    top_k: PositiveInt = 3
    """The number of documents returned for each query."""
    log_requests: Annotated[bool, SAME_RESULT] = False
    """Log each query."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.corpus and self.url:
            raise ValueError("set corpus or url, not both")
        return self


class SkyRLGymConfig(Section):
    """Options of the `skyrl_gym` environment."""

    id: str | None = None
    """The skyrl-gym environment of rows that have no `env_class`."""
    configs: Arguments = Field(default_factory=dict)
    """Each environment's `env_config`, under its id."""
    classes: Annotated[dict[str, str], BY_CONTENT] = Field(default_factory=dict)
    """Your own skyrl-gym environments, each as `PATH.py:NAME` under its id."""


class OpenEnvConfig(Section):
    """Options of the `openenv` environment."""

    url: Annotated[Url | None, SAME_RESULT] = None
    """The URL of a running OpenEnv server, such as `http://127.0.0.1:8000`."""
    api_key: Annotated[Secret | None, SAME_RESULT] = Field(None, repr=False)
    """A bearer token for the server. `${oc.env:NAME}` reads it from the environment. It is never saved."""
    reset: Arguments = Field(default_factory=dict)
    """Arguments for the server's `reset`. A row's own `seed` and `reset` columns take precedence."""
    observation_keys: list[str] | None = Field(None, min_length=1)
    """The fields of an observation that the policy sees. A dot reaches into a nested one. Null shows all that are not
    empty, and `metadata` only if there is no other."""
    step_errors: Literal["failure", "policy"] = "failure"
    """Whose fault it is when the server's `step` raises an exception or a tool times out. A `failure` is played again
    and never scored. Choose `policy` for a server that raises on an illegal move."""


class VerifiersConfig(Section):
    """Options of the `verifiers` environment."""

    id: str | None = Field(None, min_length=1)
    """The id of an installed verifiers environment, or the path of its `.py` file or its folder."""
    args: Arguments = Field(default_factory=dict)
    """The arguments of its `load_environment`. For a task set, this is what verifiers' own config has under `env`,
    such as `taskset.split`."""
    packages: list[Location] = Field(default_factory=list)
    """What to install beside verifiers in the Python environment that the run builds: requirements, wheels or
    folders."""
    python: Annotated[str | None, SAME_RESULT] = None
    """A Python that already has verifiers and the environment. Null builds one."""
    max_concurrent: Annotated[PositiveInt, SAME_RESULT] = 256
    """The maximum number of episodes that verifiers plays at a time."""

    @model_validator(mode="after")
    def _has_one_python(self) -> Self:
        if self.python and self.packages:
            raise ValueError("set python or packages, not both: nothing is installed into a Python of your own")
        return self


class NemoGymConfig(Section):
    """Options of the `nemo_gym` environment."""

    config: Arguments = Field(default_factory=dict)
    """NeMo Gym's own config: `config_paths`, and any settings that override those files."""
    agent: str | None = Field(None, min_length=1)
    """The agent server that plays a row with no `agent_ref`. Null takes the only one."""
    python: Annotated[str | None, SAME_RESULT] = None
    """A Python that has NeMo Gym. Null takes that of the command `gym`."""
    mask_flagged: bool = True
    """Leave an episode that Gym marks with `mask_sample` out of the policy's loss. Its reward counts in its group."""

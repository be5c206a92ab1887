"""Playing a task set of `verifiers.v1`."""

import inspect
from collections.abc import Iterator
from itertools import islice
from typing import Any

import verifiers.v1 as vf
from nrl_common import NO_ADDRESS, ONLY_ONE_ROLE, as_row
from nrl_worker import LIMIT_REACHED, Failure, Json, Refusal
from pydantic import BaseModel, ValidationError
from verifiers.v1.clients import ModelContext, resolve_client
from verifiers.v1.clients.client import SESSION_ID_HEADER
from verifiers.v1.clients.eval import EvalClient
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import BaseClientConfig, EvalClientConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.errors import ProviderError
from verifiers.v1.interception import server as interception
from verifiers.v1.runtimes import SubprocessConfig, runtime_is_local
from verifiers.v1.utils import loaders

_ENDLESS_SIZE = 10_000  # how many tasks are taken from a task set that never ends
_POLICY = EvalClientConfig(base_url="policy://endpoint/v1", api_key_var="NEMO_RL_UNUSED")

_endpoints: dict[str, Json] = {}  # of the running episodes, by the ids of their traces


class _Policy(EvalClient):
    """Sends each request with its episode's key, which the rest of verifiers never sees.

    verifiers keeps a client for each config until it ends, so a config for each episode would use up the memory.
    """

    async def _request(self, url: str, body: Json, headers: Any, *, stream: bool = False) -> Any:
        endpoint = _endpoints[headers[SESSION_ID_HEADER]]
        headers["Authorization"] = f"Bearer {endpoint['api_key']}"
        url = endpoint["base_url"] + url.removeprefix(_POLICY.base_url)
        try:
            return await super()._request(url, body, headers, stream=stream)
        except ProviderError as error:
            if LIMIT_REACHED in str(error):  # in these words, a harness ends the episode and has it scored
                raise ProviderError(f"context_length_exceeded: {error}", status_code=400) from None
            raise


class TasksetPlayer:
    """Loads a task set with its environment, lists its tasks and plays them."""

    def __init__(self, settings: Json) -> None:
        self._settings = settings
        self._notices: list[str] = []
        config = _read_config(settings)
        self._role = _role_of_the_policy(config)
        for path in _clients_without_an_address(config, "args"):
            raise Refusal(f".{path}.base_url: this key is required, since no model is called at a default address")
        roles = {name: self._on_this_machine(name, role) for name, role in agent_config_fields(config).items()}
        self._env = loaders.load_environment(config.model_copy(update=roles))
        taskset = self._env.taskset
        self._tasks = list(taskset if taskset.bounded else islice(taskset, _ENDLESS_SIZE))
        self.description = {"sizes": {"": len(self._tasks)}, "notices": self._notices}
        for name, harness in self._env.config.agent_harnesses().items():
            self._check_protection(name, roles[name], harness)
        interception.resolve_client = lambda client: _Policy(client) if client == _POLICY else resolve_client(client)
        self.serving = self._env.serving

    async def rows(self, split: str, start: int, stop: int) -> list[Json]:
        return [_as_row(task.data) for task in self._tasks[start:stop]]

    async def play(self, split: str, index: int, endpoint: Json) -> Json:
        traces = []

        def register(trace: Any) -> None:
            if trace.agent.name == self._role:
                traces.append(trace)
                _endpoints[trace.id] = endpoint

        context = ModelContext(model=endpoint["model"], client=_POLICY)
        try:
            episode = await self._env.run_episode(self._tasks[index], context, on_trace=register)
        finally:
            for trace in traces:
                del _endpoints[trace.id]
        errors = [*episode.errors, *(error for trace in [*traces, *episode.traces] for error in trace.errors)]
        if not episode.ok or any(not trace.ok for trace in traces):
            raise Failure(f"{errors[-1].type}: {errors[-1].message}" if errors else "the episode has failed")
        if len(traces) != 1 or not traces[0].agent.trainable:
            raise Refusal(f".id: an episode must have one trainable run of `{self._role}`. {ONLY_ONE_ROLE}")
        (trace,) = traces
        # The policy is to blame only for the time of its own turns.
        if None in trace.rewards.values() or (trace.is_timeout and trace.stop_condition != "agent_timeout"):
            raise Failure(f"the episode was not scored ({trace.stop_condition})")
        parts = {name: reward.score for name, reward in trace.rewards.items()}
        return {"reward": trace.reward, "metrics": trace.metrics | parts}

    def _on_this_machine(self, name: str, role: Any) -> Any:
        """Return a role with our defaults. verifiers' own are a shell as the harness, in a sandbox in its cloud."""
        changes = {}
        if "runtime" not in role.model_fields_set:
            changes["runtime"] = SubprocessConfig()
        elif not runtime_is_local(role.runtime) and "runtime" not in self._settings["args"].get(name, {}):
            raise Refusal(f".args.{name}.runtime.type: the environment asks for {role.runtime.type}. Set it to agree.")
        harness = role.harness
        if harness is None and loaders.default_harness_id(self._settings["id"]) == "bash":
            self._notices.append(f"`{name}` has only the task's tools. args.{name}.harness.id=bash adds a shell.")
            harness = changes["harness"] = loaders.harness_config_type("null")(id="null")
        if harness and harness.id == "null" and isinstance(changes.get("runtime", role.runtime), SubprocessConfig):
            changes["harness"] = harness.model_copy(update={"id": "nrl_chat"})
        return role.model_copy(update=changes)

    def _check_protection(self, name: str, role: Any, harness: Any) -> None:
        """Refuse to run on this machine what was written for a sandbox, unless the user has agreed."""
        if self._settings["is_unprotected"] or not isinstance(role.runtime, SubprocessConfig):
            return
        if loaders.harness_class(harness.id).EXECUTES_CODE:
            reason = f"the harness `{harness.id}` runs the model's commands"
        elif any(map(_scores_in_its_runtime, self._tasks[:1])):
            reason = "its tasks run programs to score a reply"
        else:
            return
        raise Refusal(
            f".args.{name}.runtime: {reason}, and nothing would isolate them. Set its type to docker or another of "
            f"verifiers' runtimes, or set {self._settings['env_key']}.sandbox.backend=unprotected."
        )


def _read_config(settings: Json) -> Any:
    args = settings["args"]
    try:
        return loaders.resolve_env_config(args | {"taskset": args.get("taskset", {}) | {"id": settings["id"]}})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise Refusal(f".{'.'.join(['args', *map(str, problem['loc'])])}: {problem['msg']}") from None


def _role_of_the_policy(config: Any) -> str:
    """Return the name of the one role that has no model of its own."""
    roles = agent_config_fields(config)
    names = [name for name, role in roles.items() if role.client is None]
    if len(names) != 1:
        raise Refusal(
            f".args: the policy plays exactly one of the roles {', '.join(roles)}. "
            "Give each other one a `model` and a `client.base_url`."
        )
    role = roles[names[0]]
    if role.model:
        raise Refusal(f".args.{names[0]}.model: the policy plays this role, so set it to null")
    for retries in (config.retries, role.retries):
        if retries.max_retries or retries.rules:
            raise Refusal(".args: set its `retries` to none. The run retries an episode itself (max_episode_retries).")
    return names[0]


def _clients_without_an_address(value: Any, path: str) -> Iterator[str]:
    """Yield the key of each judge or other client in a config that would call the default address."""
    if isinstance(value, BaseClientConfig) and value.base_url.startswith(NO_ADDRESS):
        yield path
    if isinstance(value, BaseModel | dict):
        for name, item in dict(value).items():
            yield from _clients_without_an_address(item, f"{path}.{name}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _clients_without_an_address(item, f"{path}.{index}")


def _scores_in_its_runtime(task: Any) -> bool:
    hooks = [*task.hooks("reward"), *task.hooks("metric")]
    if type(task).finalize is not vf.Task.finalize:
        hooks.append(task.finalize)
    return any("runtime" in inspect.signature(hook).parameters for hook in hooks)


def _as_row(data: Any) -> Json:
    messages = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, str):
        messages.append({"role": "user", "content": data.prompt})
    else:
        messages.extend(map(message_to_wire, data.prompt or ()))
    content = data.model_dump(mode="json", exclude={"idx", "id", "name"})
    return as_row(messages, getattr(data, "answer", None), content)

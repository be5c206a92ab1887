"""Starting the servers that a run's rows need, and playing an episode on them."""

import asyncio
import math
import os
import resource
import secrets
import signal
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import aiohttp
import ray
from nemo_gym.cli.env import RunHelper
from nemo_gym.server_utils import ServerClient
from nrl_config import GymConfig
from nrl_policy import Caller, Client, serve_policy
from nrl_worker import Failure, Json, Refusal, describe
from omegaconf import DictConfig, OmegaConf
from ray._private.node import Node

_REQUEST = "responses_create_params"
_TIMEOUT_KEY = "model_endpoint_readiness_timeout_seconds"
_POLL_SECONDS = 1.0


class _Launcher(RunHelper):
    """Gym's launcher, which builds each server's Python environment and starts its process."""

    def __init__(self, config: GymConfig, launched: list[str]) -> None:
        self._launched = DictConfig(
            {name: OmegaConf.to_container(config.values[name], resolve=True) for name in launched}
        )

    @property
    def is_whole(self) -> bool:
        """Whether every server is still running."""
        return all(process.poll() is None for process in self._processes.values())

    def wait_for_model_endpoints(self, global_config_dict: DictConfig) -> None:
        """Wait for the models that the launched servers call. Gym would also contact those of all the others."""
        timeout = {_TIMEOUT_KEY: global_config_dict[_TIMEOUT_KEY]}
        super().wait_for_model_endpoints(OmegaConf.merge(self._launched, timeout))


class Player:
    """Owns Gym's servers. Those that stand for the policy run in this process."""

    def __init__(self, config: Json) -> None:
        self._config = GymConfig(config)
        self.description = {
            "problems": {agent: self._config.problem_of(agent) for agent in self._config.agents},
            "cohort_sizes": {agent: self._config.cohort_size(agent) for agent in self._config.agents},
            "files_hash": self._config.files_hash,
        }
        self._setup: Json = {}
        self._episodes: dict[str, Caller] = {}  # those that are being played, by their names
        self._launch: asyncio.Task[None] | None = None
        self._stack = AsyncExitStack()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Keep the connections, Ray and the policy's servers during the block."""
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # an episode holds three connections
        # Gym's servers keep an episode's state under a cookie, which no other episode may send.
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        async with self._http, self._stack:
            yield
        os.killpg(0, signal.SIGKILL)  # the servers, and any thread that is still waiting for them

    async def start(self, setup: Json) -> None:
        """Have the servers of the `agents` running. Only the first call starts them."""
        self._setup = setup
        if self._launch is None:
            self._launch = asyncio.create_task(self._launch_servers(setup["agents"]))
        await asyncio.shield(self._launch)

    async def play(self, setup: Json, agent: str, row: Json, endpoint: Json) -> Json:
        """Have an agent play a row, and return what `_outcome` does and the options that were `ignored`."""
        await self.start(setup)  # this process may have taken the place of one that died
        name = f"policy-{secrets.token_hex(16)}"
        settings = self._config.settings(agent)
        episode = self._episodes[name] = Caller(endpoint)
        try:
            body = row | {_REQUEST: row[_REQUEST] | {"model": name}}
            async with self._http.post(f"http://{settings.host}:{settings.port}/run", json=body) as response:
                if not response.ok:
                    cause = episode.refusal or await response.text()
                    raise Failure(f"{agent} answered with the status {response.status}: {cause}")
                return _outcome(agent, row, await response.json()) | {"ignored": sorted(episode.ignored)}
        finally:
            del self._episodes[name]

    async def _launch_servers(self, agents: list[str]) -> None:
        config = self._config
        needed = config.needed_by(agents)
        gym = ServerClient(head_server_config=ServerClient.load_head_server_config(), global_config_dict=config.values)
        tasks = []
        for name in filter(config.is_policy, needed):
            settings = config.settings(name)
            listener = socket.create_server((settings.host, 0), backlog=4096)
            settings.port = listener.getsockname()[1]
            tasks.append(asyncio.create_task(serve_policy(name, settings, listener, gym, partial(self._client, name))))
        launched = [name for name in needed if not config.is_policy(name)]
        config.launch_only(launched)
        launcher = _Launcher(config, launched)
        try:
            if not config.values.get("ray_head_node_address"):
                config.values.ray_head_node_address = self._start_private_ray()
            await asyncio.to_thread(launcher.start, config.parser_config)
            for task in tasks:
                if task.done():
                    task.result()
        except Exception as error:
            raise Refusal(f": Gym's servers did not start: {describe(error)}") from None
        self._watcher = asyncio.create_task(self._watch(launcher, tasks))

    def _start_private_ray(self) -> str:
        """Start the Ray that every server of Gym joins, and return its address. The GPUs stay the run's."""
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))  # a short path
        self._stack.callback(ray.shutdown)
        # Ray's API server asks cloud metadata addresses at start, even with the dashboard and usage statistics off.
        with patch.object(Node, "start_api_server", lambda *args, **kwargs: None):
            ray.init("local", num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder)
        return ray.get_runtime_context().gcs_address

    async def _watch(self, launcher: _Launcher, tasks: list[asyncio.Task[None]]) -> None:
        """End this process once a server has ended, since Gym's others would call it for ever. The run starts anew."""
        while launcher.is_whole and not any(task.done() for task in tasks):
            await asyncio.sleep(_POLL_SECONDS)
        await self._stack.aclose()
        os.killpg(0, signal.SIGKILL)

    def _client(self, server: str, model: str | None) -> Client:
        """Return the client for a request to one of the policy's servers."""
        is_trained = server not in self._config.untrained
        caller = self._episodes.get(model or "") if is_trained else Caller(self._setup["untrained"])
        if caller is None:
            raise LookupError("this is no running episode's request: an agent must pass on the `model` of its row")
        separates_reasoning = self._config.settings(server).uses_reasoning_parser
        return Client(self._http, caller, frozenset(self._setup["template_options"]), separates_reasoning)


def _outcome(agent: str, row: Json, result: Json) -> Json:
    """Read an agent's result."""
    if failure := _failure_in(result):
        raise Failure(f"{agent} has no score: {failure}")
    parts = result.get("reward_components") or {}
    if not all(map(_is_a_number, [result.get("reward"), *parts.values()])):
        raise Failure(f"{agent} gave the reward {result.get('reward')!r}, with the components {parts!r}")
    metrics = {name: float(value) for name, value in result.items() if _is_a_number(value) and name not in row}
    return {
        "reward": float(result["reward"]),
        "parts": {name: float(value) for name, value in parts.items()},
        "metrics": metrics | {"reward": float(result["reward"])},
        "is_flagged": bool((result.get("instance_config") or {}).get("mask_sample")),
    }


def _failure_in(result: Json) -> str | None:
    """Return how a result says that its judge has failed, if it does. Its reward is then a default, usually 0."""
    if kind := result.get("_ng_failure_class"):
        return f"{kind} {result.get('_ng_failure_judge_error', '')}"
    if result.get("rubric_unresolved"):  # finance_agent_v2
        return result["judge_error"]
    if result.get("invalid_judge_response"):  # gdpval
        return "its judge gave no valid response"
    if delegated := result.get("delegated_response"):  # ns_tools passes on the result of another server
        return _failure_in(delegated)
    return None


def _is_a_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

"""Gym's config: which of its servers stand for the policy, and which an agent needs."""

import hashlib
import os
import shlex
import socket
import sys
from collections.abc import Iterable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from nemo_gym import _resolve_under_cwd_or_install
from nemo_gym.cli.env import _resolve_server_dir
from nemo_gym.config_types import ConfigError
from nemo_gym.global_config import GlobalConfigDictParser, GlobalConfigDictParserConfig, get_global_config_dict
from nrl_worker import Json, Refusal
from omegaconf import DictConfig, ListConfig, OmegaConf

AGENTS = "responses_api_agents"
MODELS = "responses_api_models"

_POLICY_CONFIG = f"{MODELS}/vllm_model/configs/vllm_model.yaml"
_POLICY_URL = "unset://policy"  # by which the policy's servers are known. Each episode has its own address.
_POLICY = {"policy_base_url": _POLICY_URL, "policy_api_key": "unset", "policy_model_name": "policy"}
_STARTS_A_MODEL = ("local_vllm_model", "genrm_model")  # on Ray's GPUs, unless it has a `base_url`
# These agents name a model of their own in their requests, by which no turn could find its episode.
_DROP_THE_MODEL = ("mini_swe_agent", "mini_swe_agent_2", "scicode_agent", "tau2", "verifiers_agent")
# These give a default score when a call to their judge fails, and not all of their results show it.
_HIDE_A_FAILED_JUDGE = ("genrm_compare", "jailbreak_detection", "longmemeval", "over_refusal_detection")
_CONNECTIONS = {"global_aiohttp_connector_limit_per_host": 1 << 14}  # Gym's default would queue a step's episodes


class GymConfig:
    """Gym's one global config, which its launcher reads and hands to every server."""

    def __init__(self, given: Json) -> None:
        if taken := sorted(given.keys() & _POLICY.keys()):
            raise Refusal(f".config.{taken[0]}: the policy is the model that the run samples from, so leave this out")
        paths = given.get("config_paths") or []
        if not isinstance(paths, list):
            raise Refusal(".config.config_paths: this must be a list of Gym's YAML files")
        defaults = _CONNECTIONS | {"head_server": {"host": "127.0.0.1", "port": _free_port()}}
        initial = defaults | given | _POLICY | {"config_paths": list(dict.fromkeys([_POLICY_CONFIG, *paths]))}
        self.parser_config = GlobalConfigDictParserConfig(
            initial_global_config_dict=DictConfig(initial), skip_load_from_cli=True
        )
        try:
            self.values = get_global_config_dict(self.parser_config)
        except ConfigError as error:
            raise Refusal(f".config: {error}") from None
        OmegaConf.set_struct(self.values, False)
        # Gym gives this to `uv venv --python`. For a version alone, uv may download a Python that is here already.
        self.values.python_version = shlex.quote(os.path.realpath(sys.executable))
        servers = GlobalConfigDictParser().filter_for_server_instance_configs(self.values)
        self._kinds = {server.name: server.SERVER_TYPE for server in servers}
        self.agents = [name for name, kind in self._kinds.items() if kind == AGENTS]
        if not self.agents:
            raise Refusal(".config: it has no agent server. List an environment's YAML file in `config_paths`.")
        self.untrained: list[str] = []  # the policy's servers that give no episode's turns
        self._separate_other_uses_of_the_policy()
        for server in self._kinds:
            if self._folder(server) in _HIDE_A_FAILED_JUDGE:
                self._mark_failed_judges(server)

    @property
    def files_hash(self) -> str:
        """A hash of the YAML files that the config is made of."""
        files = [_resolve_under_cwd_or_install(path).read_bytes() for path in self.values.config_paths]
        return hashlib.sha256(b"\0".join(files)).hexdigest()

    def settings(self, server: str) -> DictConfig:
        """Return a server's own settings, which lie under its kind and its folder."""
        return self.values[server][self._kinds[server]][self._folder(server)]

    def is_policy(self, server: str) -> bool:
        """Whether a server stands for the policy."""
        return self._kinds[server] == MODELS and self.settings(server).get("base_url") == _POLICY_URL

    def needed_by(self, agents: Iterable[str]) -> list[str]:
        """Return these agents, and every server that they refer to, directly or through others."""
        needed = list(agents)
        for server in needed:  # which grows
            for reference in self._references(self.settings(server)):
                if reference.name not in needed:
                    needed.append(reference.name)
        return needed

    def problem_of(self, agent: str) -> str | None:
        """Return why an agent cannot run, as a relative clause, or None if it can."""
        needed = self.needed_by([agent])
        if not any(self.is_policy(server) and server not in self.untrained for server in needed):
            return "whose `model_server` is not the policy. Name `policy_model` there."
        if self._folder(agent) in _DROP_THE_MODEL:
            return f"which cannot be run here, since Gym's {self._folder(agent)} does not pass on a row's `model`"
        for server in needed:
            if not self.is_policy(server) and _POLICY_URL in OmegaConf.to_yaml(self.settings(server), resolve=True):
                return f"which needs {server}. That reads `policy_base_url`, and the policy is only at `policy_model`."
            starts_a_model = self._folder(server) in _STARTS_A_MODEL and not self.settings(server).get("base_url")
            if starts_a_model and not self.values.get("ray_head_node_address"):
                return (
                    f"which needs {server}, a model that Gym would start on GPUs. Give that a `base_url`, or set "
                    "`ray_head_node_address` to a Ray cluster of Gym's Python that has GPUs for it."
                )
        return None

    def cohort_size(self, agent: str) -> int:
        """Return how many of an agent's episodes a server such as `genrm_compare` waits for, to compare them."""
        return max(int(self.settings(server).get("num_rollouts_per_prompt") or 1) for server in self.needed_by([agent]))

    def launch_only(self, launched: Iterable[str]) -> None:
        """Have Gym's launcher pass over the other servers, as it does any that has no entry point."""
        for server in self._kinds.keys() - set(launched):
            self.settings(server).pop("entrypoint", None)

    def _folder(self, server: str) -> str:
        return str(next(iter(self.values[server][self._kinds[server]])))

    def _references(self, node: Any) -> Iterator[DictConfig]:
        """Yield each `{type, name}` under a node that names a server."""
        if isinstance(node, DictConfig) and set(node) == {"type", "name"} and node.name in self._kinds:
            yield node
        elif isinstance(node, DictConfig | ListConfig):
            for child in node.values() if isinstance(node, DictConfig) else node:
                yield from self._references(child)

    def _separate_other_uses_of_the_policy(self) -> None:
        """Give a judge or a simulated user that is the policy a copy of its server, so that it is never trained."""
        for server, kind in list(self._kinds.items()):
            settings = self.settings(server)
            for key in settings:
                if (kind, key) == (AGENTS, "model_server"):
                    continue
                for reference in self._references(settings[key]):
                    if self.is_policy(reference.name) and reference.name not in self.untrained:
                        reference.name = self._untrained_copy(reference.name)

    def _mark_failed_judges(self, server: str) -> None:
        """Have Gym start a server through `nrl_judged.py`. It wants a relative path, and writes it into a command."""
        folder = _resolve_server_dir(Path(self._kinds[server], self._folder(server)))
        script = os.path.relpath(Path(__file__).with_name("nrl_judged.py").resolve(), folder.resolve())
        settings = self.settings(server)
        settings.entrypoint = shlex.join([script, settings.entrypoint])
        settings.num_workers = None  # any further process would import the server as it is

    def _untrained_copy(self, server: str) -> str:
        name = f"{server}_untrained"
        if name not in self.untrained:
            self.values[name] = deepcopy(self.values[server])
            self._kinds[name] = MODELS
            self.untrained.append(name)
        return name


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]

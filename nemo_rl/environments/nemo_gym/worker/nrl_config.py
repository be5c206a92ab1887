"""Gym's config: which of its servers stand for the policy, and which an agent needs."""

import hashlib
import os
import shlex
import socket
import sys
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from nemo_gym import _resolve_under_cwd_or_install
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
        for server in needed:
            starts_a_model = self._folder(server) in _STARTS_A_MODEL and not self.settings(server).get("base_url")
            if starts_a_model and not self.values.get("ray_head_node_address"):
                return (
                    f"which needs {server}, a model that Gym would start on GPUs. Give that a `base_url`, or set "
                    "`ray_head_node_address` to a Ray cluster of Gym's Python that has GPUs for it."
                )
        return None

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

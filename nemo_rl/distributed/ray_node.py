"""Starting Ray's processes on this machine.

Unlike `ray start`, they send no usage reports and end with this process.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from nemo_rl.config.cluster import GIB, ClusterConfig
from nemo_rl.distributed import fork_client
from nemo_rl.distributed.allocation import raise_open_file_limit, usable_memory
from nemo_rl.distributed.network import LOOPBACK, free_ports, is_free
from nemo_rl.distributed.signals import shielding_children
from nemo_rl.errors import UserError

ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0"}  # which Ray's own processes inherit

_LONGEST_TEMP_DIR = 20  # Ray adds about 80 bytes to it for a socket's path, which may have 107
_SERVERS = (
    "gcs_server",
    "node_manager",
    "object_manager",
    "runtime_env_agent",
    "metrics_agent",
    "metrics_export",
    "dashboard_agent_listen",
)
_MOST_WORKER_PORTS = 1000


@dataclass(frozen=True)
class NodeSpec:
    """The address and resources of one Ray node."""

    host: str
    cpus: int
    gpus: int
    name: str | None = None
    head: str | None = None  # the address to join, for every node but the first


@contextmanager
def open_node(spec: NodeSpec, options: ClusterConfig) -> Iterator[Any]:
    """Start a Ray node, yield Ray's `Node` once it has joined the cluster, and kill it when the block ends."""
    raise_open_file_limit()  # `ray.init` does so only for the driver, after the node's processes have started
    with ExitStack() as stack:
        # Ray replaces loopback with an outward address, unless it is told that there is one machine.
        local = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if spec.host == LOOPBACK else {}
        stack.enter_context(patch.dict(os.environ, ENVIRONMENT | local))
        from ray._private import ray_constants

        if local:  # in case Ray was imported earlier
            stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        folder = stack.enter_context(folder_for_sockets("ray"))
        with shielding_children():  # Ray must survive a stop signal, because the run needs it to save
            node = _start(spec, options, folder, stack)
            raylet = psutil.Process(node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid)
            stack.enter_context(_kill_agents_on_exit(raylet))
        yield node


def folder_for_sockets(prefix: str) -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder whose path is short enough to hold Unix sockets."""
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR else "/tmp"
    return tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)


def has_dashboard() -> bool:
    from ray._private.utils import get_dashboard_dependency_error

    return get_dashboard_dependency_error() is None


def _start(spec: NodeSpec, options: ClusterConfig, folder: str, stack: ExitStack) -> Any:
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    is_head = spec.head is None
    dashboard = None
    if is_head and options.ray.dashboard_port and has_dashboard():
        dashboard = options.ray.dashboard_port
    if dashboard and not is_free(dashboard):
        raise UserError(f"cluster.ray.dashboard_port: port {dashboard} is in use")
    ports = _ports(options)
    settings = RayParams(
        node_ip_address=spec.host,
        node_name=spec.name,
        gcs_address=spec.head,
        num_cpus=spec.cpus,
        num_gpus=spec.gpus,
        memory=usable_memory(),
        object_store_memory=_object_store_bytes(options),
        temp_dir=folder,
        worker_path=fork_client.__file__ if fork_client.ADDRESS_VARIABLE in os.environ else None,
        no_monitor=True,  # no autoscaler, because it listens on one fixed port
        dashboard_host=LOOPBACK,
        dashboard_port=dashboard,
        dashboard_agent_listen_port=ports.pop("dashboard_agent_listen_port", 0),
        **ports,
    )
    ensure_token_if_auth_enabled(create_token_if_missing=is_head)
    node = Node.__new__(Node)  # created before `__init__`, so that a failed start is cleaned up too
    stack.callback(_kill_node, node)
    # Ray's API server asks cloud metadata addresses at start, even with the dashboard and usage statistics off.
    with patch.object(Node, "start_api_server", lambda *args, **kwargs: None):
        node.__init__(settings, head=is_head, shutdown_at_exit=False, ray_init_cluster=is_head)
    if dashboard:
        _start_dashboard(node, Path(folder))
    return node


def _start_dashboard(node: Any, home: Path) -> None:
    """Start the dashboard so that it contacts nobody.

    It asks no cloud metadata address if its home folder has a cluster config, and it sends no report to an empty URL.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"HOME": str(home), "RAY_USAGE_STATS_REPORT_URL": "", "DASHBOARD_METRIC_PORT": "0"}
    (home / ".ray").symlink_to(Path.home() / ".ray")  # where the token is by default
    with patch.dict(os.environ, variables):
        node.start_api_server(include_dashboard=True, raise_on_failure=True)


def _object_store_bytes(options: ClusterConfig) -> int:
    from ray._private import utils

    if options.ray.object_store_memory is None:
        return utils.resolve_object_store_memory(min(usable_memory(), utils.estimate_available_memory()))
    room = min(usable_memory(), utils.get_shared_memory_bytes()) if psutil.LINUX else usable_memory()
    size = int(options.ray.object_store_memory * GIB)
    if size > room:
        raise UserError(
            f"cluster.ray.object_store_memory: asked for {size / GIB:g} GiB, and {room / GIB:.1f} GiB of shared memory "
            "are available"
        )
    return size


def _ports(options: ClusterConfig) -> dict[str, Any]:
    """Choose Ray's ports from `cluster.network.port_range`. Without a range, each server binds any free port."""
    if not options.network.port_range:
        return {}
    free = (port for port in free_ports(*options.network.port_range) if port != options.ray.dashboard_port)
    servers = {f"{name}_port": port for name, port in zip(_SERVERS, free, strict=False)}
    workers = ",".join(map(str, islice(free, _MOST_WORKER_PORTS)))
    if not workers:
        raise UserError("cluster.network.port_range: too few of these ports are free")
    return servers | {"worker_port_list": workers}


def _kill_node(node: Any) -> None:
    if not getattr(node, "all_processes", None):
        return
    children = []
    for _, process in node.live_processes():
        with suppress(psutil.Error):
            children += psutil.Process(process.pid).children()
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
    for child in children:
        with suppress(psutil.Error):
            child.kill()


def _is_agent(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "agent" in " ".join(process.cmdline()[:3]).lower()
    return False


@contextmanager
def _kill_agents_on_exit(raylet: psutil.Process) -> Iterator[None]:
    """Kill Ray's agents when the block ends, or when this process is killed.

    They would otherwise spend a minute trying to reach a server that has gone. A guard process kills them when its
    standard input closes.
    """
    agents = list(filter(_is_agent, raylet.children()))
    command = ["/bin/sh", "-c", 'read _; kill -9 "$@"', "guard", *(str(agent.pid) for agent in agents)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0) as guard:
        try:
            yield
        finally:
            guard.kill()
            for agent in agents:  # a raylet that has died has left them behind
                with suppress(psutil.Error):
                    agent.kill()

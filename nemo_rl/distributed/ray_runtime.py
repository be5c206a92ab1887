"""Joining a running Ray cluster, or starting a private one that keeps to this machine."""

import logging
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil

from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError

# Ray's own processes inherit these.
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # CPU workers see no GPU
}
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # or it replaces loopback with an outward address
_LONGEST_TEMP_DIR = 20  # Ray adds some 80 bytes to it for a socket's path, which holds 107


@contextmanager
def connect(shapes: Sequence[ClusterShape]) -> Iterator[None]:
    address = shapes[0].address
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, _ALWAYS | ({} if address else _PRIVATE)))
        import ray
        from ray._private import ray_constants

        # Under `uv run` it would upload this folder and build a new environment. Its variable is read only at import.
        stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        if not ray.is_initialized():  # a connection that the caller made stays the caller's
            if address:
                stack.callback(ray.shutdown)
                _join(ray, address)
            else:
                _start_private(ray, shapes, stack)
        yield


def _join(ray: Any, address: str) -> None:
    try:
        if address != "auto":  # Ray itself keeps trying a dead address for minutes
            target = urlsplit(f"//{address}")
            if not (target.hostname and target.port):
                raise ValueError("it must be HOST:PORT or auto")
            socket.create_connection((target.hostname, target.port), timeout=5).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise UserError(f"cluster.ray.address: cannot join a Ray cluster at {address}: {error}") from error


def _start_private(ray: Any, shapes: Sequence[ClusterShape], stack: ExitStack) -> None:
    from ray._private import node, ray_constants

    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR else "/tmp"
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))  # in case Ray was imported earlier
    stack.callback(ray.shutdown, wait_for_processes=True)
    # Ray's API server asks cloud metadata addresses at start, even with the dashboard and usage statistics off.
    with patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None):
        ray.init(
            "local",
            # It starts an idle process for each CPU, and would count the host's.
            num_cpus=sum(shape.workers_per_node for shape in shapes),
            num_gpus=sum(shape.gpus_per_node for shape in shapes),
            include_dashboard=False,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
    raylet = ray._private.worker._global_node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process
    stack.enter_context(_ending_with_us([p for p in psutil.Process(raylet.pid).children() if _is_agent(p)]))


def _is_agent(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "agent" in " ".join(process.cmdline()[:3]).lower()
    return False


@contextmanager
def _ending_with_us(agents: list[psutil.Process]) -> Iterator[None]:
    """If we are killed, Ray's agents would spend a minute telling a server that has gone. A guard ends them."""
    command = ["/bin/sh", "-c", 'read _; kill -9 "$@"', "guard", *(str(agent.pid) for agent in agents)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0) as guard:
        try:
            yield
        finally:
            guard.kill()

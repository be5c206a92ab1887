"""Joining a running Ray cluster, or starting a private one on this machine."""

import logging
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from nemo_rl.distributed.allocation import raise_open_file_limit
from nemo_rl.distributed.network import LOOPBACK, address_of
from nemo_rl.distributed.ray_node import ENVIRONMENT, NodeSpec, open_node
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.slurm_job import JobFolder
from nemo_rl.errors import UserError


@contextmanager
def connect(shapes: Sequence[ClusterShape]) -> Iterator[None]:
    """Connect to the cluster that the shapes name, or start a private one, for the length of the block."""
    address = shapes[0].address
    options = shapes[0].options
    raise_open_file_limit()
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, ENVIRONMENT))
        import ray
        from ray._private import ray_constants

        # Under `uv run`, Ray would upload this folder and build a new environment. It reads its switch only at import.
        stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        if folder := JobFolder.current():
            folder.write("driver", str(os.getpid()))
        if not ray.is_initialized():  # a connection that the caller made is left as it is
            if not address:
                address = stack.enter_context(open_node(_private_node(shapes), options)).address
            stack.callback(_leave, ray)
            _join(ray, address)
        yield


def _private_node(shapes: Sequence[ClusterShape]) -> NodeSpec:
    interface = shapes[0].options.network.interface
    # Ray starts an idle process for each CPU, so it is told of no more than the workers reserve.
    cpus = math.ceil(sum(shape.workers_per_node * shape.bundle["CPU"] for shape in shapes))
    return NodeSpec(address_of(interface) if interface else LOOPBACK, cpus, sum(s.gpus_per_node for s in shapes))


def _join(ray: Any, address: str) -> None:
    try:
        if address != "auto":  # Ray itself keeps trying a dead address for minutes
            target = urlsplit(f"//{address}")
            if not (target.hostname and target.port):
                raise ValueError("it must be HOST:PORT or auto")
            socket.create_connection((target.hostname, target.port), timeout=5).close()
        with _keeping_sigterm():
            ray.init(address, logging_level=logging.ERROR, job_config=_job_config(ray))
    except (OSError, ValueError) as error:
        # Ray reports a machine on which it does not run as a failed connection.
        hint = ". Start the run on one of its nodes." if "resolve node to connect" in str(error.__cause__) else ""
        raise UserError(f"cluster.ray.address: cannot join a Ray cluster at {address}: {error}{hint}") from error


def _job_config(ray: Any) -> Any:
    """Return a job's config whose workers import from the working folder only if this process does.

    Ray puts that folder first on their path, where a checkout of NVIDIA's NeMo RL would hide this package.
    """

    class JobConfig(ray.job_config.JobConfig):
        def _serialize(self) -> bytes:
            ours = set(map(os.path.abspath, sys.path))
            self._py_driver_sys_path: list[str] = [folder for folder in self._py_driver_sys_path if folder in ours]
            return super()._serialize()

    return JobConfig()


def _leave(ray: Any) -> None:
    with _keeping_sigterm():
        ray.shutdown()


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Restore our SIGTERM handler, which saves the run before it exits, after Ray has replaced it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

"""The task that `examples/slurm/ray.sbatch` runs on every node.

It keeps Ray running, and on the first node it also runs the user's command.
"""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import psutil
from pydantic import TypeAdapter, ValidationError

from nemo_rl.config.cluster import GIB, ClusterConfig
from nemo_rl.config.compose import compose
from nemo_rl.config.run import ALGORITHMS, RunConfig
from nemo_rl.distributed.allocation import allocated_gpus, usable_cores, usable_memory
from nemo_rl.distributed.network import LOOPBACK, address_of, address_towards, set_collective_interface
from nemo_rl.distributed.ray_node import NodeSpec, open_node
from nemo_rl.distributed.signals import STOP_SIGNALS
from nemo_rl.distributed.slurm_job import Job, JobFolder
from nemo_rl.errors import RunError, UserError

T = TypeVar("T")

_POLL_SECONDS = 0.2
_MOST_RESTARTS = 3
_SPEC = TypeAdapter(NodeSpec)
_ADVICE = "If the nodes have several networks, set cluster.network.interface to one that they share."


class _Preempted(Exception):
    """The job was preempted before the command started."""


def cluster_options(command: Sequence[str]) -> ClusterConfig:
    """Read the cluster's options from the command's `--config` and `key=value` words, because Ray starts before it."""
    words = []
    for word in command:
        words += word.split("=", 1) if word.startswith("--config=") else [word]
    files = [Path(file).expanduser() for flag, file in pairwise(words) if flag == "--config"]
    overrides = [word for word in words if re.match(rf"({'|'.join(RunConfig.model_fields)})(\.[\w.]+)?=", word)]
    algorithm = next((word for word in words if word in ALGORITHMS), ALGORITHMS[0])
    try:
        tree = compose(algorithm, files[-1] if files else None, overrides)
        return ClusterConfig.model_validate(tree.get("cluster", {}))
    except (UserError, ValidationError):  # the command reports its own mistakes, and its file may not be one of ours
        return ClusterConfig()


class Task:
    """One node's part of the job. The first node leads, and the others follow."""

    def __init__(self, folder: JobFolder, command: Sequence[str]) -> None:
        self._folder = folder
        self._command = command
        self._name = os.environ["SLURMD_NODENAME"]
        self._num_nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
        self._start_seconds = float(os.environ.get("NRL_START_SECONDS") or 300)
        self._options = cluster_options(command)
        interface = self._options.network.interface
        if interface:
            set_collective_interface(interface)

    def lead(self) -> int:
        """Start the cluster, and return the command's exit status."""
        self._folder.write("token", secrets.token_hex(32))
        spec = self._spec(None)
        with open_node(spec, self._options) as node:
            self._folder.write("address", node.address)
            self._register(spec)
            nodes = self._wait(self._all_nodes, self._describe_missing)
            cpus = min(each.cpus for each in nodes)
            gpus = min(each.gpus for each in nodes)
            job = Job(address=node.address, num_nodes=len(nodes), cpus=cpus, gpus=gpus, options=self._options)
            self._folder.write("job", job.model_dump_json())
            return self._run(os.environ | {"RAY_ADDRESS": node.address})

    def follow(self) -> int:
        """Stay in the cluster until the command has ended. If Ray dies on this node, restart it while the run waits."""
        head = self._wait(
            lambda: self._folder.read("address") or self._folder.read("status"),
            lambda: "the first node did not start Ray",
        )
        for _ in range(1 + _MOST_RESTARTS):
            if self._folder.read("status"):
                return 0
            spec = self._spec(head)
            with open_node(spec, self._options) as node:
                self._register(spec)
                while not node.dead_processes():
                    if self._folder.read("status"):
                        return 0
                    time.sleep(_POLL_SECONDS)
            _print_status(f"Ray has died on {self._name}.")
        raise RunError(f"Ray has died {1 + _MOST_RESTARTS} times")

    def _spec(self, head: str | None) -> NodeSpec:
        """Describe this node. `head` is the first node's address, or None on the first node."""
        spec = NodeSpec(LOOPBACK, usable_cores(), allocated_gpus(), self._name, head)
        interface = self._options.network.interface
        host = address_of(interface) if interface else None
        try:
            if head:
                first, _, port = head.rpartition(":")
                socket.create_connection((first, int(port)), timeout=20).close()  # Ray would keep trying for minutes
                host = host or address_towards(first)
            elif not host and self._num_nodes > 1:
                host = socket.gethostbyname(socket.gethostname())
        except OSError as error:
            raise RunError(f"cannot reach the first node at {head or 'its name'}: {error}. {_ADVICE}") from error
        return replace(spec, host=host) if host and not host.startswith("127.") else spec

    def _register(self, spec: NodeSpec) -> None:
        memory = usable_memory() / GIB
        _print_status(
            f"Ray is up on {spec.name} ({spec.host}) with {spec.cpus} CPUs, {spec.gpus} GPUs and {memory:.1f} GiB."
        )
        self._folder.write(f"node_{spec.name}", _SPEC.dump_json(spec).decode())

    def _nodes(self) -> list[NodeSpec]:
        return [_SPEC.validate_json(text) for text in self._folder.read_all("node_*")]

    def _all_nodes(self) -> list[NodeSpec] | None:
        """Return all nodes once they have started Ray, and None until then. Raise if waiting longer is pointless."""
        failed = self._folder.read_all("failed_*")
        if failed:
            raise RunError(f"Ray did not start on {', '.join(failed)}")
        if self._folder.read("SIGTERM"):
            raise _Preempted
        if self._folder.read("SIGUSR1"):  # a requeued job would only come here again
            raise UserError("the job's time ran out before its command started. Raise --time, or shorten --signal.")
        nodes = self._nodes()
        return nodes if len(nodes) == self._num_nodes else None

    def _describe_missing(self) -> str:
        joined = ", ".join(str(node.name) for node in self._nodes())
        return f"of the nodes {os.environ['SLURM_JOB_NODELIST']}, only {joined} started Ray"

    def _wait(self, find: Callable[[], T | None], describe: Callable[[], str]) -> T:
        """Poll `find` until it returns something. On a timeout, raise an error that begins with `describe()`."""
        deadline = time.monotonic() + self._start_seconds
        while not (found := find()):
            if time.monotonic() > deadline:
                raise RunError(f"{describe()} within {self._start_seconds:g} s (NRL_START_SECONDS)")
            time.sleep(_POLL_SECONDS)
        return found

    def _run(self, variables: dict[str, str]) -> int:
        """Run the command, forward stop signals to it, and return its exit status."""
        try:
            process = subprocess.Popen(self._command, env=variables)
        except OSError as error:
            raise UserError(f"cannot run {self._command[0]}: {error.strerror}") from error
        # Signals go to the training process, which writes its pid to the folder. A shell in between would die of them.
        driver = psutil.Process(process.pid)
        unsent = list(STOP_SIGNALS)
        while process.poll() is None or _is_alive(driver):
            with suppress(psutil.NoSuchProcess):
                pid = int(self._folder.read("driver") or driver.pid)
                if pid != driver.pid:
                    driver = psutil.Process(pid)
            for number in [number for number in unsent if self._folder.read(number.name)]:
                unsent.remove(number)
                with suppress(psutil.NoSuchProcess):
                    (driver if _is_alive(driver) else process).send_signal(number)
            time.sleep(_POLL_SECONDS)
        return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _print_status(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main(command: Sequence[str]) -> int:
    name = os.environ["SLURMD_NODENAME"]
    is_first = os.environ["SLURM_PROCID"] == "0"
    folder = JobFolder.current()
    if not (folder and folder.path.is_dir()):
        _print_status(
            f"error: {name} does not see the folder from which the job was submitted. Use one that all nodes share."
        )
        return 2
    for number in STOP_SIGNALS:  # the batch script records its own signals in the same way
        signal.signal(number, lambda number, _: folder.write(signal.Signals(number).name, "sent"))
    os.environ.pop("RAY_AUTH_TOKEN", None)  # it would override the job's own token
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(folder.path / "token"), PYTHONUNBUFFERED="1")
    os.environ.update(RAY_ENABLE_UV_RUN_RUNTIME_ENV="0", RAY_enable_worker_prestart="0")
    status = 1
    try:
        task = Task(folder, command)
        status = task.lead() if is_first else task.follow()
    except _Preempted:
        status = os.EX_TEMPFAIL
    except (UserError, RunError) as error:
        _print_status(f"error: {name}: {error}")
        status = 2 if isinstance(error, UserError) else 1
    finally:
        if is_first:
            folder.write("status", str(status))
        elif status:
            folder.write(f"failed_{name}", name)
    return 0  # the real status is in the folder, because srun would report any node's


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

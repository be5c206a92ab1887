"""The task that `examples/slurm/ray.sbatch` runs on every node. It keeps Ray up, and the first runs the command."""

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
from nemo_rl.distributed.network import LOOPBACK, address_of, address_towards, direct_collectives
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
    """Before the command has started."""


def cluster_options(command: Sequence[str]) -> ClusterConfig:
    """Ray starts before the command, so its options come from the command's `--config` and `key=value` words."""
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    files = [Path(file).expanduser() for flag, file in pairwise(words) if flag == "--config"]
    overrides = [word for word in words if re.match(rf"({'|'.join(RunConfig.model_fields)})(\.[\w.]+)?=", word)]
    algorithm = next((word for word in words if word in ALGORITHMS), ALGORITHMS[0])
    try:
        tree = compose(algorithm, files[-1] if files else None, overrides)
        return ClusterConfig.model_validate(tree.get("cluster", {}))
    except (UserError, ValidationError):  # the command reports its own mistakes, and its file may not be one of ours
        return ClusterConfig()


class Task:
    def __init__(self, folder: JobFolder, command: Sequence[str]) -> None:
        self._folder, self._command = folder, command
        self._name, self._num_nodes = os.environ["SLURMD_NODENAME"], int(os.environ["SLURM_JOB_NUM_NODES"])
        self._start_seconds = float(os.environ.get("NRL_START_SECONDS") or 300)
        self._options = cluster_options(command)
        if interface := self._options.network.interface:
            direct_collectives(interface)

    def lead(self) -> int:
        """Start the cluster, and return the command's exit status."""
        self._folder.write("token", secrets.token_hex(32))
        with open_node(spec := self._spec(None), self._options) as node:
            self._folder.write("address", node.address)
            self._announce(spec)
            nodes = self._wait(self._all_nodes, self._describe_missing)
            cpus, gpus = min(each.cpus for each in nodes), min(each.gpus for each in nodes)
            job = Job(address=node.address, num_nodes=len(nodes), cpus=cpus, gpus=gpus, options=self._options)
            self._folder.write("job", job.model_dump_json())
            return self._run(os.environ | {"RAY_ADDRESS": node.address})

    def follow(self) -> int:
        """Stay in the cluster until the command has ended. The run waits for a node whose Ray has died."""
        head = self._wait(
            lambda: self._folder.read("address") or self._folder.read("status"),
            lambda: "the first node did not start Ray",
        )
        for _ in range(1 + _MOST_RESTARTS):
            if self._folder.read("status"):
                return 0
            with open_node(spec := self._spec(head), self._options) as node:
                self._announce(spec)
                while not node.dead_processes():
                    if self._folder.read("status"):
                        return 0
                    time.sleep(_POLL_SECONDS)
            _say(f"Ray has died on {self._name}.")
        raise RunError(f"Ray has died {1 + _MOST_RESTARTS} times")

    def _spec(self, head: str | None) -> NodeSpec:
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

    def _announce(self, spec: NodeSpec) -> None:
        memory = usable_memory() / GIB
        _say(f"Ray is up on {spec.name} ({spec.host}) with {spec.cpus} CPUs, {spec.gpus} GPUs and {memory:.1f} GiB.")
        self._folder.write(f"node_{spec.name}", _SPEC.dump_json(spec).decode())

    def _nodes(self) -> list[NodeSpec]:
        return [_SPEC.validate_json(text) for text in self._folder.read_all("node_*")]

    def _all_nodes(self) -> list[NodeSpec] | None:
        if failed := self._folder.read_all("failed_*"):
            raise RunError(f"Ray did not start on {', '.join(failed)}")
        if self._folder.read("SIGTERM"):
            raise _Preempted
        if self._folder.read("SIGUSR1"):  # a requeued job would only come here again
            raise UserError("the job's time ran out before its command started. Raise --time, or shorten --signal.")
        return nodes if len(nodes := self._nodes()) == self._num_nodes else None

    def _describe_missing(self) -> str:
        joined = ", ".join(str(node.name) for node in self._nodes())
        return f"of the nodes {os.environ['SLURM_JOB_NODELIST']}, only {joined} started Ray"

    def _wait(self, find: Callable[[], T | None], describe: Callable[[], str]) -> T:
        deadline = time.monotonic() + self._start_seconds
        while not (found := find()):
            if time.monotonic() > deadline:
                raise RunError(f"{describe()} within {self._start_seconds:g} s (NRL_START_SECONDS)")
            time.sleep(_POLL_SECONDS)
        return found

    def _run(self, variables: dict[str, str]) -> int:
        try:
            process = subprocess.Popen(self._command, env=variables)
        except OSError as error:
            raise UserError(f"cannot run {self._command[0]}: {error.strerror}") from error
        # The training process names itself, because a shell between it and us would die of a signal.
        driver, unsent = psutil.Process(process.pid), list(STOP_SIGNALS)
        while process.poll() is None or _is_alive(driver):
            with suppress(psutil.NoSuchProcess):
                if (pid := int(self._folder.read("driver") or driver.pid)) != driver.pid:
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


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main(command: Sequence[str]) -> int:
    name, is_first = os.environ["SLURMD_NODENAME"], os.environ["SLURM_PROCID"] == "0"
    folder = JobFolder.current()
    if not (folder and folder.path.is_dir()):
        _say(f"error: {name} does not see the folder from which the job was submitted. Use one that all nodes share.")
        return 2
    for number in STOP_SIGNALS:  # the batch script notes those that it gets in the same way
        signal.signal(number, lambda number, _: folder.write(signal.Signals(number).name, "sent"))
    os.environ.pop("RAY_AUTH_TOKEN", None)  # it would win over the job's own
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(folder.path / "token"), PYTHONUNBUFFERED="1")
    os.environ.update(RAY_ENABLE_UV_RUN_RUNTIME_ENV="0", RAY_enable_worker_prestart="0")
    status = 1
    try:
        task = Task(folder, command)
        status = task.lead() if is_first else task.follow()
    except _Preempted:
        status = os.EX_TEMPFAIL
    except (UserError, RunError) as error:
        _say(f"error: {name}: {error}")
        status = 2 if isinstance(error, UserError) else 1
    finally:
        if is_first:
            folder.write("status", str(status))
        elif status:
            folder.write(f"failed_{name}", name)
    return 0  # the status is in the folder, as srun would report that of any node


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

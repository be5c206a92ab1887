"""The two ends of a call to a Ray actor."""

import gc
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch

from nemo_rl.config.cluster import ResourcesConfig
from nemo_rl.distributed.allocation import raise_open_file_limit, usable_cores
from nemo_rl.distributed.faults import WorkerFault, WorkerLost, is_out_of_memory
from nemo_rl.distributed.instruments import Instruments, label
from nemo_rl.distributed.network import LOOPBACK, address_of, direct_collectives, interface_at
from nemo_rl.distributed.slot import Address, Rendezvous, Slot, keep_collectives_on_loopback, keep_to_share
from nemo_rl.distributed.variables import adopt_variables
from nemo_rl.distributed.watchdog import Watchdog
from nemo_rl.distributed.worker_group import name_of
from nemo_rl.errors import RunError, UserError
from nemo_rl.user_code import import_plugins

_FIRST_CALL_SECONDS = 3600  # at least, because it may download, load or compile


class Place(NamedTuple):
    host: str
    gpus: list[str]
    scratch: str


class Host:
    """The actor. It starts empty, because a worker's rank depends on where Ray has put it."""

    def __init__(self) -> None:
        # Until the first call has ended. A third of the time that imports take goes to collections that free nothing.
        gc.disable()
        raise_open_file_limit()  # somebody else may have started this node

    def locate(self, interface: str | None, variables: dict[str, str]) -> Place:
        """Set up the process's environment, and return where it is. This is the first call to every actor."""
        adopt_variables(variables)  # first, so that what follows wins
        host = address_of(interface) if interface else ray.util.get_node_ip_address()
        if interface:
            direct_collectives(interface)
        elif host == LOOPBACK:
            keep_collectives_on_loopback()
        elif own := interface_at(host):  # gloo would go by the machine's name, which Debian and Ubuntu put on loopback
            os.environ.setdefault("GLOO_SOCKET_IFNAME", own)
        # Ray shows a CPU worker every GPU, and a GPU worker too on a cluster that was set up for some other trainers.
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        folder = ray._private.worker.global_worker.node.get_session_dir_path()
        return Place(host, [gpu.zfill(3) for gpu in gpus], folder)

    def share_node(self, workers_on_node: int, resources: ResourcesConfig, device: torch.device) -> None:
        torch.set_num_threads(max(1, usable_cores() // workers_on_node))
        keep_to_share(resources, device)

    def settle(self, driver_folder: Path, plugins: Sequence[str]) -> None:
        if driver_folder.is_dir():  # so that relative paths mean what they mean to the user
            os.chdir(driver_folder)
        import_plugins(plugins)

    def take(self, slot: Slot) -> None:
        self._slot, self._instruments = slot, Instruments(slot.device)
        self._rendezvous = Rendezvous(slot)

    def open_rendezvous(self, on_one_machine: bool) -> Address:
        return self._rendezvous.open(on_one_machine)

    def join_rendezvous(self, address: Address) -> None:
        self._rendezvous.join(address)

    def build(self, worker: Callable[..., object], *args: Any) -> None:
        self._worker = worker(self._slot, *args)

    def call(self, method: str, *args: Any) -> Any:
        name = name_of(method, args)
        # Ray's own wrapper of this does nothing unless a variable was set when the cluster started.
        on_timeline = ray._private.worker.global_worker.core_worker.profile_event(name.encode())
        try:
            with on_timeline, label(name):
                return getattr(self._worker, method)(*args)
        finally:
            gc.enable()

    def measure(self, method: str, *args: Any) -> Any:
        return getattr(self._instruments, method)(*args)


class RayWorker:
    """The driver's handle on one actor. Its failures name the role and the rank."""

    def __init__(self, actor: Any, role: str, rank: int, watchdog: Watchdog, hang_seconds: float) -> None:
        self._actor, self._watchdog, self._hang_seconds = actor, watchdog, hang_seconds
        self._name = f"{role} worker of rank {rank}"
        self._called: set[str] = set()

    def host(self, method: str, *args: Any) -> Future[Any]:
        return self._future(getattr(self._actor, method).remote(*args), is_first=True)

    def call(self, method: str, *args: Any) -> Future[Any]:
        kind = name_of(method, args)
        is_first = kind not in self._called
        self._called.add(kind)
        return self._future(self._actor.call.remote(method, *args), is_first)

    def stop(self) -> None:
        ray.kill(self._actor)

    def _future(self, reference: Any, is_first: bool) -> Future[Any]:
        named: Future[Any] = Future()
        named.set_running_or_notify_cancel()  # a call that was sent cannot be taken back
        seconds = max(self._hang_seconds, _FIRST_CALL_SECONDS * is_first)
        silence = f"the {self._name} did not answer within {seconds:g} s (recovery.hang_seconds)"
        self._watchdog.watch(named, seconds, lambda: WorkerLost(silence))

        def relay(plain: Future[Any]) -> None:
            with suppress(InvalidStateError):  # it was given up on
                if error := plain.exception():
                    named.set_exception(self._explain(error))
                else:
                    named.set_result(plain.result())

        reference.future().add_done_callback(relay)
        return named

    def _explain(self, error: BaseException) -> Exception:
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return MemoryError(f"Ray ended the {self._name}: {error}")
        if not isinstance(error, ray.exceptions.RayTaskError):
            return WorkerLost(f"the {self._name} died: {error}")
        if isinstance(cause := error.cause, UserError):
            return cause
        if is_out_of_memory(cause):
            return MemoryError(f"in the {self._name}: {cause}")
        trace = re.sub(r"\x1b\[\d+m", "", str(error))  # Ray colours it
        # gloo, NCCL and CUDA raise RuntimeError. Other errors are of the code, and would only come again.
        kind = WorkerFault if isinstance(cause, RuntimeError | OSError) else RunError
        return kind(f"the {self._name} raised {type(cause).__name__}: {cause}\n{trace}")

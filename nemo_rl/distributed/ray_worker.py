"""The two ends of a call to a Ray worker: the actor `Host`, and the driver's handle `RayWorker`."""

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
from nemo_rl.distributed.network import LOOPBACK, address_of, interface_at, set_collective_interface
from nemo_rl.distributed.slot import Address, Rendezvous, Slot, apply_resource_limits, keep_collectives_on_loopback
from nemo_rl.distributed.timeouts import Watchdog
from nemo_rl.distributed.variables import adopt_variables
from nemo_rl.distributed.worker_group import name_of
from nemo_rl.errors import RunError, UserError
from nemo_rl.user_code import import_plugins

_FIRST_CALL_SECONDS = 3600  # the least timeout for a first call, which may download, load or compile


class Place(NamedTuple):
    """Where Ray has put an actor."""

    host: str
    gpus: list[str]
    scratch: str


class Host:
    """The Ray actor that holds a worker. It starts empty, because a worker's rank depends on where Ray puts it."""

    def __init__(self) -> None:
        # Garbage collection is off until the first call ends. It takes a third of the import time, and frees nothing.
        gc.disable()
        raise_open_file_limit()  # somebody else may have started this node

    def locate(self, interface: str | None, variables: dict[str, str]) -> Place:
        """Set up the process's environment, and return where it is. This is the first call to every actor."""
        adopt_variables(variables)  # first, so that the settings below override them
        host = address_of(interface) if interface else ray.util.get_node_ip_address()
        if interface:
            set_collective_interface(interface)
        elif host == LOOPBACK:
            keep_collectives_on_loopback()
        else:
            # gloo would use the host name's address, which is loopback on Debian and Ubuntu.
            host_interface = interface_at(host)
            if host_interface:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", host_interface)
        # Ray shows every GPU to a CPU worker, and on some clusters to a GPU worker too.
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        folder = ray._private.worker.global_worker.node.get_session_dir_path()
        return Place(host, [gpu.zfill(3) for gpu in gpus], folder)

    def share_node(self, workers_on_node: int, resources: ResourcesConfig, device: torch.device) -> None:
        """Limit this process to its share of the node."""
        torch.set_num_threads(max(1, usable_cores() // workers_on_node))
        apply_resource_limits(resources, device)

    def settle(self, driver_folder: Path, plugins: Sequence[str]) -> None:
        """Change to the driver's working folder, and import the user's plugins."""
        if driver_folder.is_dir():  # so that relative paths mean what they mean to the user
            os.chdir(driver_folder)
        import_plugins(plugins)

    def take(self, slot: Slot) -> None:
        """Accept the slot that the driver has assigned."""
        self._slot = slot
        self._instruments = Instruments(slot.device)
        self._rendezvous = Rendezvous(slot)

    def open_rendezvous(self, on_one_machine: bool) -> Address:
        return self._rendezvous.open(on_one_machine)

    def join_rendezvous(self, address: Address) -> None:
        self._rendezvous.join(address)

    def build(self, worker: Callable[..., object], *args: Any) -> None:
        """Construct the worker."""
        self._worker = worker(self._slot, *args)

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of the worker, with a label in profiles and on Ray's timeline."""
        name = name_of(method, args)
        # Ray's own wrapper of this does nothing unless a variable was set when the cluster started.
        on_timeline = ray._private.worker.global_worker.core_worker.profile_event(name.encode())
        try:
            with on_timeline, label(name):
                return getattr(self._worker, method)(*args)
        finally:
            gc.enable()

    def measure(self, method: str, *args: Any) -> Any:
        """Call a method of this process's `Instruments`."""
        return getattr(self._instruments, method)(*args)


class RayWorker:
    """The driver's handle on one actor. Its errors name the role and the rank."""

    def __init__(self, actor: Any, role: str, rank: int, watchdog: Watchdog, hang_seconds: float) -> None:
        self._actor = actor
        self._watchdog = watchdog
        self._hang_seconds = hang_seconds
        self._name = f"{role} worker of rank {rank}"
        self._called: set[str] = set()

    def host(self, method: str, *args: Any) -> Future[Any]:
        """Call a method of the `Host` itself."""
        return self._future(getattr(self._actor, method).remote(*args), is_first=True)

    def call(self, method: str, *args: Any) -> Future[Any]:
        """Call a method of the worker that the `Host` holds."""
        kind = name_of(method, args)
        is_first = kind not in self._called
        self._called.add(kind)
        return self._future(self._actor.call.remote(method, *args), is_first)

    def stop(self) -> None:
        ray.kill(self._actor)

    def _future(self, reference: Any, is_first: bool) -> Future[Any]:
        """Return a future for a call, which fails with one of our errors if the actor raises, dies or hangs."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # a call that was sent cannot be cancelled
        seconds = self._hang_seconds
        if is_first:
            seconds = max(seconds, _FIRST_CALL_SECONDS)
        message = f"the {self._name} did not answer within {seconds:g} s (recovery.hang_seconds)"
        self._watchdog.watch(future, seconds, lambda: WorkerLost(message))

        def relay(ray_future: Future[Any]) -> None:
            with suppress(InvalidStateError):  # the watchdog has already failed it
                error = ray_future.exception()
                if error:
                    future.set_exception(self._translate_error(error))
                else:
                    future.set_result(ray_future.result())

        reference.future().add_done_callback(relay)
        return future

    def _translate_error(self, error: BaseException) -> Exception:
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return MemoryError(f"Ray ended the {self._name}: {error}")
        if not isinstance(error, ray.exceptions.RayTaskError):
            return WorkerLost(f"the {self._name} died: {error}")
        cause = error.cause
        if isinstance(cause, UserError):
            return cause
        if is_out_of_memory(cause):
            return MemoryError(f"in the {self._name}: {cause}")
        trace = re.sub(r"\x1b\[\d+m", "", str(error))  # Ray colours it
        # gloo, NCCL and CUDA raise RuntimeError. Other errors are bugs, which a restart would only repeat.
        kind = WorkerFault if isinstance(cause, RuntimeError | OSError) else RunError
        return kind(f"the {self._name} raised {type(cause).__name__}: {cause}\n{trace}")

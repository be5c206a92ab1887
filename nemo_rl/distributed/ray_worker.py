"""The two ends of a call to a Ray actor."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch

from nemo_rl.distributed.slot import Address, Rendezvous, Slot, keep_collectives_on_loopback, usable_cores
from nemo_rl.errors import RunError, UserError
from nemo_rl.user_code import import_plugins


class Place(NamedTuple):
    host: str
    gpus: list[str]
    scratch: str


class Host:
    """The actor. It starts empty, because a worker's rank depends on where Ray has put it."""

    def locate(self) -> Place:
        folder = ray._private.worker.global_worker.node.get_session_dir_path()
        return Place(ray.util.get_node_ip_address(), [str(gpu).zfill(3) for gpu in ray.get_gpu_ids()], folder)

    def settle(
        self, slot: Slot, workers_on_node: int, driver_folder: Path, plugins: Sequence[str], variables: dict[str, str]
    ) -> None:
        os.environ.update(variables)
        self._slot = slot
        self._rendezvous = Rendezvous(slot)
        if slot.host == "127.0.0.1":
            keep_collectives_on_loopback()
        torch.set_num_threads(max(1, usable_cores() // workers_on_node))
        if driver_folder.is_dir():  # so that relative paths mean what they mean to the user
            os.chdir(driver_folder)
        import_plugins(plugins)

    def open_rendezvous(self, on_one_machine: bool) -> Address:
        return self._rendezvous.open(on_one_machine)

    def join_rendezvous(self, address: Address) -> None:
        self._rendezvous.join(address)

    def build(self, worker: Callable[..., object], *args: Any) -> None:
        self._worker = worker(self._slot, *args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)


class RayWorker:
    """The driver's handle on one actor. Its failures name the role and the rank."""

    def __init__(self, actor: Any, role: str, rank: int) -> None:
        self._actor = actor
        self._name = f"{role} worker of rank {rank}"

    def host(self, method: str, *args: Any) -> Future[Any]:
        return self._future(getattr(self._actor, method).remote(*args))

    def call(self, method: str, *args: Any) -> Future[Any]:
        return self.host("call", method, *args)

    def _future(self, reference: Any) -> Future[Any]:
        named: Future[Any] = Future()
        named.set_running_or_notify_cancel()  # a call that was sent cannot be taken back

        def relay(plain: Future[Any]) -> None:
            if error := plain.exception():
                named.set_exception(self._explain(error))
            else:
                named.set_result(plain.result())

        reference.future().add_done_callback(relay)
        return named

    def _explain(self, error: BaseException) -> Exception:
        if not isinstance(error, ray.exceptions.RayTaskError):
            return RunError(f"the {self._name} died: {error}")
        if isinstance(error.cause, UserError):
            return error.cause
        trace = re.sub(r"\x1b\[\d+m", "", str(error))  # Ray colours it
        return RunError(f"the {self._name} raised {type(error.cause).__name__}: {error.cause}\n{trace}")

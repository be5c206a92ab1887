"""Starting a private Ray cluster's workers as forks of one process that has already imported their libraries.

Importing torch, vLLM and Megatron takes each worker longer than all of its work on a tiny model. Ray runs
`fork_client.py` in place of its own script for a worker, and that asks the server here for a fork which runs Ray's.
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

from nemo_rl.distributed import fork_client
from nemo_rl.distributed.ray_node import folder_for_sockets
from nemo_rl.distributed.signals import shielding_children
from nemo_rl.errors import RunError

_STANDARD_STREAMS = 3


@contextmanager
def forking_workers(modules: Sequence[str]) -> Iterator[None]:
    """Have the Ray nodes that start in the block fork their workers, with these modules imported.

    Only for workers on CPUs, on Linux. If the server dies, each later worker imports them for itself.
    """
    variables = _variables_for_imports()
    with folder_for_sockets("forks") as folder, socket.socket(socket.AF_UNIX) as listener:
        address = f"{folder}/socket"  # in a folder that only this user can enter
        listener.bind(address)
        listener.listen()
        ours, theirs = socket.socketpair()  # the server ends when this closes, even if this process is killed
        with ours, theirs:
            files = (listener.fileno(), theirs.fileno())
            command = [sys.executable, "-P", "-m", __name__, *map(str, files), *modules]
            with shielding_children():  # as Ray's own workers are, so that a run can finish its step
                server = subprocess.Popen(
                    command, env=os.environ | variables, stdin=subprocess.DEVNULL, pass_fds=files, process_group=0
                )
            theirs.close()
            listener.close()
            try:
                if not ours.recv(1):  # Ray gives a worker only a minute to start, which the imports may exceed
                    raise RunError(f"the workers cannot import all of {', '.join(modules)}")
                for_clients = {
                    fork_client.ADDRESS_VARIABLE: address,
                    fork_client.IMPORTS_VARIABLE: json.dumps([list(modules), variables]),
                }
                with patch.dict(os.environ, for_clients):
                    yield
            finally:
                server.kill()
                server.wait()


def _variables_for_imports() -> dict[str, str]:
    """Return the variables under which a process imports as a worker does once Ray has set it up."""
    # Ray puts these two folders first on a worker's path, if this process imports from them too.
    folders = [str(Path.cwd()), str(Path(sys.argv[0]).resolve().parent)]
    ours = set(map(os.path.abspath, sys.path))
    path = [folder for folder in folders if folder in ours]
    if inherited := os.environ.get("PYTHONPATH"):
        path.append(inherited)
    # Ray gives a worker one thread to begin with. A fork would hang on a pool of them that an import had started.
    return {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"}


def _serve(listener: socket.socket, owner: socket.socket, modules: Sequence[str]) -> socket.socket:
    """Import the modules, and fork for each client. This returns only in a fork, with the connection to its client."""
    gc.disable()
    # Ray reads a node's settings from the environment as it is imported, and only the clients have those.
    sys.modules["ray"] = None  # type: ignore[assignment]
    for name in modules:
        import_module(name)
    del sys.modules["ray"]
    gc.freeze()  # or a collection in each fork would copy the pages that they share
    gc.enable()

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the forks
    with suppress(BrokenPipeError):  # the owner was killed during the imports
        owner.sendall(b"!")
    while owner not in wait([listener, owner]):
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            owner.close()
            return client
        client.close()
    sys.exit()


def _become_a_worker(client: socket.socket) -> None:
    """Take on the client's streams, arguments, environment and folder, and run Ray's script for a worker."""
    os.setpgid(0, 0)  # Ray kills a worker's whole group
    _, streams, _, _ = socket.recv_fds(client, 1, _STANDARD_STREAMS)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with client.makefile("rb") as lines:
        request = lines.readline()
    if not request.endswith(b"\n"):  # Ray has killed the client
        sys.exit()
    arguments, variables, folder = json.loads(request)
    os.environ.update(variables)
    os.chdir(folder)
    _seed_anew()
    client.sendall(b"!")
    threading.Thread(target=_end_with, args=(client,), daemon=True).start()

    sys.argv = [fork_client.worker_script(), *arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _seed_anew() -> None:
    """Give this fork random numbers of its own, as a new process has. Python does so only for `random`.

    Otherwise an unseeded draw would agree between ranks and after resuming, which in the real job it does not.
    """
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _end_with(client: socket.socket) -> None:
    """Kill this process's group once the client has ended, because that is what Ray started and may kill."""
    with suppress(OSError):
        client.recv(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _listener, _owner = (socket.socket(fileno=int(number)) for number in sys.argv[1:3])
    _become_a_worker(_serve(_listener, _owner, sys.argv[3:]))

"""Starting a private Ray cluster's workers as forks of one process that has already imported their libraries.

Importing torch, vLLM and Megatron takes each worker longer than all of its work on a tiny model. Ray runs
`fork_client.py` in place of its own script for a worker, and that asks the server here for a fork which runs Ray's.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from nemo_rl.distributed import fork_client
from nemo_rl.distributed.ray_node import folder_for_sockets
from nemo_rl.errors import RunError

_STANDARD_STREAMS = 3


@contextmanager
def forking_workers(modules: Sequence[str]) -> Iterator[None]:
    """Have the Ray nodes that start in the block fork their workers, with these modules imported.

    Only for workers on CPUs, on Linux.
    """
    with folder_for_sockets("forks") as folder, socket.socket(socket.AF_UNIX) as listener:
        address = f"{folder}/socket"  # in a folder that only this user can enter
        listener.bind(address)
        listener.listen()
        ours, theirs = socket.socketpair()  # the server ends when this closes, even if this process is killed
        with ours, theirs:
            files = (listener.fileno(), theirs.fileno())
            command = [sys.executable, "-P", "-m", __name__, *map(str, files), *modules]
            server = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files, process_group=0)
            theirs.close()
            listener.close()
            try:
                if not ours.recv(1):  # Ray gives a worker only a minute to start, which the imports may exceed
                    raise RunError(f"the workers cannot import all of {', '.join(modules)}")
                with patch.dict(os.environ, {fork_client.ADDRESS_VARIABLE: address}):
                    yield
            finally:
                server.kill()
                server.wait()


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
    owner.sendall(b"!")
    while owner not in select.select([listener, owner], [], [])[0]:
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
        arguments, variables, folder = json.loads(lines.readline())
    os.environ.update(variables)
    os.chdir(folder)
    threading.Thread(target=_end_with, args=(client,), daemon=True).start()

    ray = find_spec("ray")
    assert ray and ray.origin
    sys.argv = [str(Path(ray.origin).parent / "_private/workers/default_worker.py"), *arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _end_with(client: socket.socket) -> None:
    """Kill this process once the client has ended, because that is the one which Ray started and may kill."""
    with suppress(OSError):
        client.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _listener, _owner = (socket.socket(fileno=int(number)) for number in sys.argv[1:3])
    _become_a_worker(_serve(_listener, _owner, sys.argv[3:]))

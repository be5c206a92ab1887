"""The script that Ray starts for a worker within `forking_workers`. It lives as long as the fork that does the work."""

import json
import os
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

ADDRESS_VARIABLE = "NEMO_RL_FORK_SERVER"
IMPORTS_VARIABLE = "NEMO_RL_FORK_IMPORTS"  # the server's modules, and the variables with which it imports them


def worker_script() -> str:
    """Return the path of Ray's own script for a worker, without importing Ray."""
    ray = find_spec("ray")
    assert ray and ray.origin
    return str(Path(ray.origin).parent / "_private/workers/default_worker.py")


def _ask_for_a_fork(server: socket.socket) -> bool:
    """Send the server this process's streams, arguments, environment and folder, and return whether a fork has them."""
    try:
        server.connect(os.environ[ADDRESS_VARIABLE])
        socket.send_fds(server, [b"!"], [0, 1, 2])
        server.sendall(json.dumps([sys.argv[1:], dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        return bool(server.recv(1))
    except OSError:
        return False


def _become_a_worker() -> None:
    """Replace this process with an ordinary worker, which imports the server's modules for itself."""
    modules, variables = json.loads(os.environ[IMPORTS_VARIABLE])
    command = [sys.executable, worker_script(), *sys.argv[1:], f"--worker-preload-modules={','.join(modules)}"]
    os.execve(sys.executable, command, os.environ | variables)


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as _server:
        if _ask_for_a_fork(_server):
            _server.recv(1)
        else:  # `ray.init` would wait for this worker for ever, and Ctrl-C does not interrupt it
            _become_a_worker()

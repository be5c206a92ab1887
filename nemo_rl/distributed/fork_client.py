"""The script that Ray starts for a worker within `forking_workers`. It lives as long as the fork that does the work."""

import json
import os
import socket
import sys
from pathlib import Path

ADDRESS_VARIABLE = "NEMO_RL_FORK_SERVER"

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[ADDRESS_VARIABLE])
        socket.send_fds(server, [b"!"], [0, 1, 2])
        server.sendall(json.dumps([sys.argv[1:], dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        server.recv(1)

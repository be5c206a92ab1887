"""Importing this makes the process write down, and refuse, each attempt to reach beyond this machine."""

import os
import sys
from pathlib import Path


def _audit(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1", "localhost", b"localhost"):
        Path(os.environ["CONTACTS_FILE"]).write_text(repr(host))
        raise ConnectionRefusedError(host)


sys.addaudithook(_audit)

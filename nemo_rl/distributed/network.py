"""Addresses and ports of this machine."""

import os
import random
import socket
from collections.abc import Iterator
from contextlib import suppress

import psutil

from nemo_rl.errors import UserError

LOOPBACK = "127.0.0.1"


def _addresses() -> dict[str, str]:
    """Each interface's first IPv4 address, which is the one that gloo and NCCL take."""
    return {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }


def interface_at(address: str) -> str | None:
    return next((name for name, own in _addresses().items() if own == address), None)


def loopback_interface() -> str:
    return interface_at(LOOPBACK) or "lo"


def address_of(interface: str) -> str:
    if interface not in (addresses := _addresses()):
        raise UserError(
            f"cluster.network.interface: {socket.gethostname()} has no interface {interface} with an IPv4 address. "
            f"It has {', '.join(addresses)}."
        )
    return addresses[interface]


def address_towards(host: str) -> str:
    """The one from which this machine reaches `host`. Finding it sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]


def direct_collectives(interface: str) -> None:
    """Ours and an engine's alike would else listen at the address of the machine's name."""
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)


def free_ports(first: int, last: int) -> Iterator[int]:
    """In a random order, so that jobs that start on one machine at once do not pick the same."""
    for port in random.SystemRandom().sample(range(first, last + 1), last - first + 1):
        if is_free(port):
            yield port


def is_free(port: int) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("", port))
        return True
    return False

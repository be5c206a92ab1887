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
    """Return each interface's first IPv4 address, which is the one that gloo and NCCL use."""
    return {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }


def interface_at(address: str) -> str | None:
    """Return the name of the interface that has this address, if any."""
    return next((name for name, own in _addresses().items() if own == address), None)


def loopback_interface() -> str:
    return interface_at(LOOPBACK) or "lo"


def address_of(interface: str) -> str:
    """Return an interface's IPv4 address."""
    addresses = _addresses()
    if interface not in addresses:
        raise UserError(
            f"cluster.network.interface: {socket.gethostname()} has no interface {interface} with an IPv4 address. "
            f"It has {', '.join(addresses)}."
        )
    return addresses[interface]


def address_towards(host: str) -> str:
    """Return the local address from which this machine reaches `host`. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]


def set_collective_interface(interface: str) -> None:
    """Make gloo and NCCL use this interface, in our groups and an engine's. By default they go by the host name."""
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)


def free_ports(first: int, last: int) -> Iterator[int]:
    """Yield the free ports of a range in random order, so that jobs that start together pick different ones."""
    for port in random.SystemRandom().sample(range(first, last + 1), last - first + 1):
        if is_free(port):
            yield port


def is_free(port: int) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("", port))
        return True
    return False

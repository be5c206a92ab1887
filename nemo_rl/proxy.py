"""Which proxy, if any, the user's environment variables name for a URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass


def proxy_for(url: str) -> str | None:
    """Return the proxy to use for a URL, or None to connect directly.

    Hosts in `NO_PROXY` are reached directly. So is this machine's loopback address, which a proxy cannot reach.
    """
    parts = urlsplit(url)
    proxies = getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    host = parts.hostname
    if not (proxy and host):
        return None
    if host == "localhost" or host.endswith(".localhost"):
        return None
    if proxy_bypass(f"{host}:{parts.port}" if parts.port else host):
        return None
    address = _parse_address(host)
    if address:
        if address.is_loopback or address.is_unspecified:
            return None
        no_proxy_entries = proxies.get("no", "").split(",")
        if any(_is_in_network(entry, address) for entry in no_proxy_entries):
            return None
    return proxy if "://" in proxy else f"http://{proxy}"


@contextmanager
def loopback_without_a_proxy() -> Iterator[None]:
    """Add the loopback address to `NO_PROXY` during the block, for the user's own HTTP clients in this process."""
    no_proxy_hosts = getproxies().get("no")
    if no_proxy_hosts != "*":
        no_proxy_hosts = f"{no_proxy_hosts},127.0.0.1" if no_proxy_hosts else "127.0.0.1"
    previous = {name: os.environ.get(name) for name in ("no_proxy", "NO_PROXY")}
    os.environ.update(dict.fromkeys(previous, no_proxy_hosts))
    try:
        yield
    finally:  # restore only these two, because the run may have set other variables meanwhile
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _parse_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _is_in_network(network: str, address: IPv4Address | IPv6Address) -> bool:
    """Return whether an address is in a `NO_PROXY` entry such as `10.0.0.0/8`, which urllib does not understand."""
    try:
        return address in ip_network(network.strip(), strict=False)
    except ValueError:
        return False

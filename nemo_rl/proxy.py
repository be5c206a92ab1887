"""Which proxy, if any, the user's environment variables name for a URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass


def proxy_for(url: str) -> str | None:
    """Return the proxy's URL, or None for a host in `NO_PROXY`. A proxy cannot reach this machine's loopback."""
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
    if address := _address(host):
        networks = proxies.get("no", "").split(",")
        if address.is_loopback or address.is_unspecified or any(_holds(each, address) for each in networks):
            return None
    return proxy if "://" in proxy else f"http://{proxy}"


@contextmanager
def loopback_without_a_proxy() -> Iterator[None]:
    """Add loopback to `NO_PROXY`, for clients in this process that are not ours."""
    direct = getproxies().get("no")
    if direct != "*":
        direct = f"{direct},127.0.0.1" if direct else "127.0.0.1"
    before = {name: os.environ.get(name) for name in ("no_proxy", "NO_PROXY")}
    os.environ.update(dict.fromkeys(before, direct))
    try:
        yield
    finally:  # only these two, since a whole run has set others meanwhile
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _holds(network: str, address: IPv4Address | IPv6Address) -> bool:
    """urllib does not know entries such as `10.0.0.0/8`."""
    try:
        return address in ip_network(network.strip(), strict=False)
    except ValueError:
        return False

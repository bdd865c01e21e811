"""Chooses the network interface of PyTorch's Gloo, where no launcher has.

Gloo listens at the address of the host's name. Debian and Ubuntu give that name 127.0.1.1, where
no other host reaches it.
"""

import contextlib
import fcntl
import ipaddress
import os
import socket
from collections.abc import Callable
from pathlib import Path

_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def choose_interface() -> None:
    """Sets GLOO_SOCKET_IFNAME if it is unset, and Gloo would be out of the other ranks' reach."""
    master = os.environ.get("MASTER_ADDR")
    if _VARIABLE in os.environ or not master or _all_ranks_are_local(master):
        return
    own = _local_address(socket.gethostname(), socket.socket.bind)
    if own is not None and not own.is_loopback:
        return
    interfaces = _interfaces()
    source = _local_address(master, socket.socket.connect)
    if source is not None and source in interfaces:
        os.environ[_VARIABLE] = interfaces[source]
    elif interfaces:
        # This is the master's own host, and nothing tells where the others are.
        os.environ[_VARIABLE] = _default_route() or next(iter(interfaces.values()))


def _all_ranks_are_local(master: str) -> bool:
    size = os.environ.get("WORLD_SIZE")
    if local_size := os.environ.get("LOCAL_WORLD_SIZE"):
        return local_size == size
    return size == "1" or master in ("localhost", "127.0.0.1", "::1")


def _local_address(
    host: str, attach: Callable[[socket.socket, tuple[object, ...]], None]
) -> Address | None:
    """The address of a datagram socket that is bound or connected to `host`. Nothing is sent."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                attach(probe, target)
                return ipaddress.ip_address(probe.getsockname()[0])
    return None


def _interfaces() -> dict[Address, str]:
    """The interface of each address that another host may reach."""
    found: dict[Address, str] = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                request = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[ipaddress.IPv4Address(request[20:24])] = name
    for digits, *_, name in _table("if_inet6"):
        found[ipaddress.IPv6Address(bytes.fromhex(digits))] = name
    return {a: name for a, name in found.items() if name != "lo" and not a.is_link_local}


def _default_route() -> str | None:
    routes = _table("route")
    return next((route[0] for route in routes if route[1] == route[7] == "00000000"), None)


def _table(name: str) -> list[list[str]]:
    path = Path("/proc/net", name)
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

"""Addresses, ports and sockets."""

import asyncio
import contextlib
import os
import secrets
import socket
import sys
import tempfile
from urllib.parse import urlsplit

import psutil

from forge.errors import ConfigError
from forge.util.tasks import timeout

Address = str | tuple[str, int]
"""A Unix socket's path, or an IP address and a port."""

_CONNECT_SECONDS = 3
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}  # gives up after 40 s


def listen(host: str | None) -> tuple[socket.socket, Address]:
    """Listen on a free port of `host`, or without one on a new Unix socket. Call `unlink` when done."""
    if host:
        listener = socket.create_server((host, 0), family=family_of(host))
        return listener, (host, listener.getsockname()[1])
    name = f"forge-{secrets.token_hex(8)}"
    path = f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    return listener, path


def unlink(address: Address) -> None:
    """Remove a Unix socket's file. On Linux there is none."""
    if isinstance(address, str) and not address.startswith("\0"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address)


async def connect(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    if isinstance(address, str):
        return await asyncio.open_unix_connection(address)
    return await asyncio.open_connection(*address)


def keep_alive(connection: socket.socket) -> None:
    """Have the kernel end a connection to a lost host. Unlike a timeout, this spares a suspended process."""
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def split_address(address: str) -> tuple[str, int]:
    """Parse `host:port`, `[v6]:port` or either after `tcp://`."""
    try:
        parts = urlsplit("//" + address.removeprefix("tcp://"))
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ConfigError(f"'{address}' should look like HOST:PORT, for example 10.0.0.5:26600.")


def tcp_url(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def resolve(host: str) -> str:
    try:
        return str(min(socket.getaddrinfo(host, None))[4][0])  # IPv4 first
    except OSError as error:
        raise ConfigError(f"Can't find the host '{host}': {error.strerror}.") from None


async def is_listening(host: str, port: int) -> bool:
    try:
        async with timeout(_CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(host, port)
    except OSError:
        return False
    writer.close()
    return True


def configured_address() -> str | None:
    """This host's address, if the user has set one."""
    return os.environ.get("MY_HOST_IP") or os.environ.get("MY_HOST_IPV6")


def own_address(peer: str | None) -> str:
    """This host's address as `peer` sees it; loopback without one."""
    if configured := configured_address():
        return configured
    if peer is None:
        return "127.0.0.1"
    with socket.socket(family_of(peer), socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))  # looks up the route; nothing is sent
        return probe.getsockname()[0]


def free_port(host: str) -> int:
    with socket.socket(family_of(host)) as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, owned in interfaces if any(a.address == address for a in owned)), None)

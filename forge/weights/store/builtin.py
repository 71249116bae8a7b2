"""The store for when torchstore can't run: a dict of bytes behind a socket.

A connection carries one request: the server's secret, a verb, a key and a value. The reply is a status and a
value. Nothing is unpickled.
"""

import hmac
import mmap
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from forge.errors import WeightsError
from forge.runtime.network import keep_alive
from forge.util.tasks import in_thread

_REQUEST = struct.Struct("!cIQ")  # verb, bytes in the key, bytes in the value
_REPLY = struct.Struct("!?Q")  # found, bytes in the value
_PUT, _GET, _DELETE, _KEYS = b"p", b"g", b"d", b"k"
_HANDSHAKE_SECONDS = 60  # after that there is no deadline, because either side may be suspended


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while len(buffer):
        if not (count := connection.recv_into(buffer)):
            raise ConnectionError("the connection was closed")
        buffer = buffer[count:]


def _receive(connection: socket.socket, size: int) -> memoryview:
    # Unlike the heap, a mapping always goes back to the system when a bucket is deleted.
    buffer = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if size >= 2**20 else bytearray(size))
    receive_into(connection, buffer)
    return buffer


def _send(connection: socket.socket, head: bytes, value: bytes | memoryview) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(head)
    if len(value):
        connection.sendall(value)


def _wait_while_alive(connection: socket.socket) -> None:
    connection.settimeout(None)
    keep_alive(connection)


class Listener:
    """A port that hands each connection to `answer`, in a thread, once it has given the secret in `url`."""

    def __init__(self, host: str, answer: Callable[[socket.socket], None]) -> None:
        self._answer = answer
        self._secret = secrets.token_hex(16).encode()
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        self._socket = socket.create_server(address[:2], family=family, backlog=1024)
        self._address = ip, port = self._socket.getsockname()[:2]
        self.url = f"tcp://:{self._secret.decode()}@{f'[{ip}]' if ':' in ip else ip}:{port}"
        self._closed = False
        self._thread = threading.Thread(target=self._accept, name="forge-store", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            socket.create_connection(self._address, timeout=1).close()  # wakes `accept`
        self._thread.join(timeout=5)
        self._socket.close()

    def _accept(self) -> None:
        with self._socket:  # if this thread dies, clients are refused instead of left waiting
            while not self._closed:
                with suppress(OSError):
                    connection, _ = self._socket.accept()
                    threading.Thread(target=self._admit, args=[connection], daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):  # a client that dies halfway has changed nothing
            connection.settimeout(_HANDSHAKE_SECONDS)
            if hmac.compare_digest(_receive(connection, len(self._secret)), self._secret):
                _wait_while_alive(connection)
                self._answer(connection)


class StoreServer:
    """The built-in store. It serves from threads, so it doesn't depend on any event loop."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._values: dict[str, memoryview] = {}
        self._listener = Listener(host, self._answer)
        self.url = self._listener.url

    def close(self) -> None:
        self._listener.close()
        self._values.clear()

    def _answer(self, connection: socket.socket) -> None:
        verb, key_size, value_size = _REQUEST.unpack(_receive(connection, _REQUEST.size))
        key = str(_receive(connection, key_size), "utf-8")
        reply = self._apply(verb, key, _receive(connection, value_size))
        _send(connection, _REPLY.pack(reply is not None, len(reply or b"")), reply or b"")

    def _apply(self, verb: bytes, key: str, value: memoryview) -> bytes | memoryview | None:
        if verb == _GET:
            return self._values.get(key)
        if verb == _KEYS:
            return "\n".join(name for name in list(self._values) if name.startswith(f"{key}.")).encode()
        if verb == _PUT:
            self._values[key] = value
        elif verb == _DELETE:
            self._values.pop(key, None)
        return b""


class StoreClient:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._host, self._port, self._secret = parts.hostname, parts.port or 0, parts.password or ""

    async def put(self, key: str, value: bytes | memoryview) -> None:
        await in_thread(self._request, _PUT, key, value)

    async def get(self, key: str) -> memoryview:
        return await in_thread(self._request, _GET, key)

    async def delete(self, key: str) -> None:
        await in_thread(self._request, _DELETE, key)

    async def keys(self, prefix: str) -> list[str]:
        return str(await in_thread(self._request, _KEYS, prefix), "utf-8").splitlines()

    def _request(self, verb: bytes, key: str, value: bytes | memoryview = b"") -> memoryview:
        name = key.encode()
        head = self._secret.encode() + _REQUEST.pack(verb, len(name), len(value)) + name
        try:
            with socket.create_connection((self._host, self._port), _HANDSHAKE_SECONDS) as connection:
                _wait_while_alive(connection)
                _send(connection, head, value)
                found, size = _REPLY.unpack(_receive(connection, _REPLY.size))
                reply = _receive(connection, size)
        except OSError as error:
            raise WeightsError(
                f"The weight store at {self._host}:{self._port} doesn't answer ({error}). "
                "Check that the process that started it is still running, and that its host can be reached."
            ) from error
        if not found:
            raise KeyError(key)
        return reply

"""A connection to a relay. It opens with the relay's secret, and then carries JSON messages and raw bytes."""

import json
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from forge.errors import WeightsError
from forge.runtime.network import keep_alive
from forge.weights.store.builtin import receive_into


class Connection:
    """Either end. A peer that has gone, or is silent for longer than the socket's timeout, is an OSError."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(connected)

    @classmethod
    def open(cls, url: str, timeout: float | None) -> "Connection":
        parts = urlsplit(url)
        connection = cls(socket.create_connection((parts.hostname, parts.port or 0), timeout))
        connection.socket.sendall((parts.password or "").encode())
        return connection

    def ask(self, verb: str, payload: bytes = b"", **arguments: Any) -> dict[str, Any]:
        """Send a request, and return the reply. A refusal is a WeightsError."""
        self.send({"verb": verb, **arguments}, payload)
        while (reply := self.receive()).get("waiting"):
            pass
        if "error" in reply:
            raise WeightsError(reply["error"])
        return reply

    def send(self, message: dict[str, Any], payload: bytes = b"") -> None:
        text = json.dumps(message).encode()
        self.socket.sendall(len(text).to_bytes(4, "big") + text + payload)

    def receive(self) -> dict[str, Any]:
        return json.loads(self.read(int.from_bytes(self.read(4), "big")))

    def read(self, size: int) -> bytes:
        self.read_into(memoryview(buffer := bytearray(size)))
        return bytes(buffer)

    def read_into(self, buffer: memoryview) -> None:
        receive_into(self.socket, buffer)

    def hang_up(self, timeout: float) -> None:
        """Wait for the relay to close its end, which it does once it has let go of this caller's images."""
        with suppress(OSError):
            self.socket.settimeout(timeout)
            self.socket.shutdown(socket.SHUT_WR)
            self.socket.recv(1)

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
        self.socket.close()

"""The stream's control messages: JSON over a ZeroMQ pair, which notices when the other end has gone."""

import os
from contextlib import suppress
from types import TracebackType
from typing import Any

import zmq

from forge.errors import WeightsError
from forge.util.tasks import in_thread

_START_SECONDS = 600  # that one end waits for the other
_FROZEN_MS = 60_000  # ZeroMQ's own thread answers heartbeats, so a busy peer isn't taken for a frozen one
_POLL_MS = 100


class Channel:
    """One end of the pair, as a context manager. An exception that leaves it reaches the other end too."""

    def __init__(self, handle: str, *, bind: bool) -> None:
        self._handle = handle
        self._peer = "receiver" if bind else "sender"
        is_file = handle.startswith("ipc://") and "@" not in handle
        self._path = handle.removeprefix("ipc://") if is_file else None
        self._owns_path = bind
        self._connected = False
        self._waited = 0.0  # added up by polls, so that a suspension doesn't count
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PAIR)
        self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = _FROZEN_MS // 10, _FROZEN_MS
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        try:
            (self._socket.bind if bind else self._socket.connect)(handle)
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise WeightsError(
                f"Can't use '{handle}': {error}. A handle looks like ipc:///tmp/w.sock."
            ) from None
        if bind and self._path:
            os.chmod(self._path, 0o600)

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error:
            with suppress(zmq.Again):
                self._socket.send_json({"error": f"{kind.__name__}: {error}"}, zmq.NOBLOCK)
        if self._owns_path and self._path:
            with suppress(FileNotFoundError):
                os.unlink(self._path)
        self._socket.disable_monitor()
        self._context.destroy(linger=1000)

    def send(self, **message: Any) -> None:
        with suppress(zmq.Again):  # the other end has gone, and the next `receive` says why
            self._socket.send_json(message, zmq.NOBLOCK)

    def receive(self) -> Any:
        while not self._is_ready(zmq.POLLIN):
            pass
        message: Any = self._socket.recv_json()
        if not self._connected:  # the sender of the stream before may have hung up on us meanwhile
            self._connected = True
            while self._monitor.poll(0):
                self._monitor.recv_multipart()
        if "error" in message:
            raise WeightsError(f"The weight stream's {self._peer} failed with {message['error']}")
        return message

    async def accept(self) -> None:
        while not await in_thread(self._is_ready, zmq.POLLOUT):
            pass
        self._connected = True

    async def reply(self) -> Any:
        while not await in_thread(self._is_ready, zmq.POLLIN):
            pass
        return self.receive()

    def _is_ready(self, event: int) -> bool:
        """Poll the socket, only briefly, so that a caller can be cancelled."""
        gone = self._connected and self._monitor.poll(0)
        if self._socket.poll(_POLL_MS, event):  # a message sent just before the end still counts
            return True
        if gone:
            self._owns_path = True  # a killed sender couldn't remove it
            raise WeightsError(f"The weight stream's {self._peer} died or froze before the end.")
        self._waited += _POLL_MS / 1000
        if not self._connected and self._waited > _START_SECONDS:
            raise WeightsError(
                f"No {self._peer} came to {self._handle} in {_START_SECONDS:.0f} s. Start it too."
            )
        return False

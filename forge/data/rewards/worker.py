"""The processes that run rewards: first the driver's side, then the worker's.

A request is pickled. A reply is a line of JSON, because a reward may run code that the model wrote.
A worker takes its next call as soon as the last one has ended or is awaiting something.
"""

import asyncio
import contextlib
import fcntl
import inspect
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from forge.data.rewards.calling import Reward, RewardCall, Traits
from forge.data.rewards.outcome import Outcome, describe
from forge.errors import ConfigError
from forge.util.imports import import_object
from forge.util.pickling import dumps
from forge.util.signals import STOP_SIGNALS, block_stop_signals
from forge.util.tasks import timeout

_START_SECONDS = 300.0  # a reward may load a model when it is imported
_CANCEL_SECONDS = 2.0  # for a worker to confirm that it has cancelled a call
_STALL_SECONDS = 0.5  # an event loop that stands still for longer is blocked
_MAX_REPLY_BYTES = 2**26
_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"

Specs = dict[str, tuple[str | bytes, dict[str, Any]]]
"""For each reward's name, its import path or pickle, and its `args`."""


class CallFailedError(Exception):
    """A call has no result. The message is worded to follow the reward's name."""


class CallInterruptedError(CallFailedError):
    """A worker died or was blocked while it had several calls, so the fault may be another call's."""


@dataclass
class _PendingRequest:
    on_waiting: Callable[[], None] | None
    shared: bool
    """Whether the worker has had another request at the same time."""
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    status: str = ""
    """`done`, `failed`, `cancelled`, `blocked` or `lost`."""
    value: Any = None

    def answer(self, status: str, value: Any) -> None:
        self.status, self.value = status, value
        self.answered.set()

    async def wait(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with timeout(seconds):
                await self.answered.wait()
        return self.answered.is_set()


class RewardWorker:
    """The driver's handle on a worker process, which can be started again after it was lost."""

    def __init__(self, specs: Specs) -> None:
        self._specs = specs
        self._process: subprocess.Popen[bytes] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self._pending: dict[int, _PendingRequest] = {}
        self._numbers = itertools.count()
        self._services: dict[str, Any] = {}

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def start(self) -> dict[str, Traits]:
        """Start the process and load the rewards. Raises ConfigError if one can't be loaded."""
        self.stop()
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                self._process = _launch(theirs.fileno())
            reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=_MAX_REPLY_BYTES)
            self._listener = asyncio.create_task(self._listen(reader))
            loaded = await self._ask("load", self._specs, _START_SECONDS)
            if isinstance(loaded, str):
                raise ConfigError(loaded)
        except BaseException as error:
            self.stop()
            if isinstance(error, CallFailedError):
                raise ConfigError(f"Loading the rewards failed: it {error}.") from None
            raise
        return {name: Traits(*traits) for name, traits in loaded.items()}

    async def send_services(self, services: dict[str, Any]) -> None:
        """Give the process the services' handles, unless it has them."""
        if services != self._services:
            await self._ask("services", services, _START_SECONDS)
            self._services = dict(services)

    async def call(
        self, call: RewardCall, seconds: float, on_waiting: Callable[[], None] | None
    ) -> list[Outcome]:
        """Run a call. `on_waiting` is called once it awaits something, and the worker can take another."""
        return [Outcome(*outcome) for outcome in await self._ask("call", call, seconds, on_waiting)]

    def stop(self, reason: str | None = None) -> None:
        """Kill the process with everything that it started, and fail its calls."""
        process, self._process, self._services = self._process, None, {}
        if self._listener:
            self._listener.cancel()
        if self._writer:
            self._writer.transport.abort()
        self._listener = self._writer = None
        status = _kill(process) if process else 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        while self._pending:
            self._pending.popitem()[1].answer("lost", reason or f"ended its process ({cause})")

    async def _ask(
        self, kind: str, payload: Any, seconds: float, on_waiting: Callable[[], None] | None = None
    ) -> Any:
        number = next(self._numbers)
        self._send(number, kind, payload)
        for other in self._pending.values():
            other.shared = True
        request = self._pending[number] = _PendingRequest(on_waiting, shared=bool(self._pending))
        too_slow = f"timed out after {seconds:g} s" + " (its `timeout`)" * (kind == "call")
        try:
            in_time = await request.wait(seconds)
            if not in_time and request.shared:
                self._send(number, "cancel", seconds)
                await request.wait(_CANCEL_SECONDS)
        except asyncio.CancelledError:
            if number in self._pending and request.shared:
                request.on_waiting = None
                self._send(number, "cancel", seconds)
            elif number in self._pending:
                self.stop()
            raise
        if number in self._pending:
            self.stop(too_slow)
        if request.status == "done" and in_time:
            return request.value
        if request.status == "failed":
            raise CallFailedError(request.value)
        failure = (
            CallInterruptedError if request.shared and request.status != "cancelled" else CallFailedError
        )
        raise failure(request.value if request.status == "lost" else too_slow)

    def _send(self, number: int, kind: str, payload: Any) -> None:
        if self._writer is None:
            raise CallInterruptedError("lost its process")
        try:
            body = dumps(payload)
        except Exception as error:
            raise CallFailedError(f"can't be sent its arguments ({describe(error)})") from None
        self._writer.write(f"{number} {kind} {len(body)}\n".encode() + body)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        """Pass each reply to its request, until the process ends or writes nonsense."""
        with contextlib.suppress(Exception):
            while True:
                number, status, value = json.loads(await reader.readline())
                request = self._pending.get(number)
                if request and status != "waiting":
                    self._pending.pop(number).answer(status, value)
                elif request and request.on_waiting:
                    request.on_waiting()
        self.stop()


def _launch(descriptor: int) -> "subprocess.Popen[bytes]":
    # The child inherits the mask, and so holds these signals back until it has its handlers.
    mask = block_stop_signals()
    try:
        return subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(descriptor), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
            env={"PYTHONHASHSEED": "0", **os.environ},  # every worker orders a set alike
            start_new_session=True,  # Ctrl-C doesn't reach it, and its children can be killed with it
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _kill(process: "subprocess.Popen[bytes]") -> int:
    """Kill a worker, then what it started, and return its exit status."""
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout=5)
    with contextlib.suppress(ProcessLookupError, PermissionError):  # none is left
        # multiprocessing's tracker outlives SIGTERM, and needs a moment to remove a pool's semaphores.
        for _ in range(25):
            os.killpg(process.pid, signal.SIGTERM)
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    if process.stdin:
        process.stdin.close()
    return process.returncode or 0


def serve(descriptor: int) -> None:
    """Be a worker: answer the driver's requests until it ends."""
    _die_with_driver()
    _survive_stop_signals()
    del sys.argv[1:]  # a reward's file may parse them
    sys.warnoptions.append("ignore:resource_tracker")  # that it had to clean up after a killed worker
    # A spawned child first imports its parent's main module. This one lets it import files loaded by path.
    sys.modules["__main__"].__spec__ = __spec__
    # A child that kept the socket open would hide this process's death from the driver.
    os.set_inheritable(descriptor, False)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.register_at_fork(after_in_child=lambda: os.dup2(nothing, descriptor, inheritable=False))
    with asyncio.Runner() as runner, contextlib.suppress(EOFError, ConnectionError):
        reader, writer = runner.run(asyncio.open_unix_connection(sock=socket.socket(fileno=descriptor)))
        server = _Server(runner.get_loop(), writer)
        while True:
            server.handle(*runner.run(_next_request(reader)))


async def _next_request(reader: asyncio.StreamReader) -> tuple[int, str, bytes]:
    number, kind, size = (await reader.readuntil()).split()
    return int(number), kind.decode(), await reader.readexactly(int(size))


class _Server:
    """Handles requests on the main thread, where `signal.alarm` works. Async calls go on between them."""

    def __init__(self, loop: asyncio.AbstractEventLoop, writer: asyncio.StreamWriter) -> None:
        self._loop, self._writer = loop, writer
        self._rewards: dict[str, Reward] = {}
        self._services: dict[str, Any] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._last_beat, self._last_stall = time.monotonic(), float("-inf")

    def handle(self, number: int, kind: str, body: bytes) -> None:
        try:
            payload = pickle.loads(body)
        except Exception as error:
            return self._reply(number, "failed", f"can't be sent its arguments ({describe(error)})")
        match kind:
            case "load":
                self._reply(number, "done", self._load(payload))
            case "services":
                self._services = payload
                self._reply(number, "done")
            case "call":
                self._call(number, payload)
            case "cancel" if task := self._tasks.pop(number, None):
                task.cancel()
                self._beat()
                was_blocked = time.monotonic() - self._last_stall < payload
                self._reply(number, "blocked" if was_blocked else "cancelled")

    def _load(self, specs: Specs) -> dict[str, Traits] | str:
        """Load the rewards. Give their traits, or else the reason why one can't be loaded."""
        for name, (source, args) in specs.items():
            try:
                fn = import_object(source) if isinstance(source, str) else pickle.loads(source)
                self._rewards[name] = Reward(fn, args)
            except ConfigError as error:
                return f"The reward '{name}' can't be loaded: {error}"
            except (Exception, SystemExit) as error:
                return f"The reward '{name}' can't be loaded: {describe(error)}. Check its `fn` and `args`."
        return {name: reward.traits for name, reward in self._rewards.items()}

    def _call(self, number: int, call: RewardCall) -> None:
        outcomes = self._rewards[call.reward](call, self._services)
        if not inspect.isawaitable(outcomes):
            return self._reply(number, "done", outcomes)
        if not self._tasks:
            self._last_beat = time.monotonic()
        self._tasks[number] = self._loop.create_task(self._finish(number, outcomes))
        self._loop.call_soon(self._reply, number, "waiting")  # after the task's first step

    async def _finish(self, number: int, outcomes: Awaitable[list[Outcome]]) -> None:
        heartbeat = self._loop.create_task(self._heartbeat())
        result = await outcomes
        heartbeat.cancel()
        if self._tasks.pop(number, None):
            self._reply(number, "done", result)

    async def _heartbeat(self) -> None:
        while True:
            await asyncio.sleep(_STALL_SECONDS / 2)
            self._beat()

    def _beat(self) -> None:
        now = time.monotonic()
        if now - self._last_beat > _STALL_SECONDS:
            self._last_stall = now
        self._last_beat = now

    def _reply(self, number: int, status: str, value: Any = None) -> None:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()  # what a reward printed would be lost when the process is killed
        self._writer.write(json.dumps([number, status, value]).encode() + b"\n")


def _survive_stop_signals() -> None:
    """Leave it to the driver to end this process, since a scheduler signals every process of a job.

    An ignored signal would stay ignored in the programs that a reward starts. A handler doesn't.
    """

    def set_handlers(handler: Any) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    set_handlers(lambda *_: None)
    os.register_at_fork(
        before=block_stop_signals,
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS),
        after_in_child=lambda: set_handlers(signal.SIG_DFL),
    )


def _die_with_driver() -> None:
    """The driver holds our standard input open and never writes to it, so it closes when the driver ends."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":  # the kernel kills us, even while a reward holds the interpreter's lock
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()

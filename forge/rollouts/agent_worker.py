"""A process that runs agents, each on a thread of its own, so that one that blocks holds up no other.

It reads pickled orders from the driver. Its replies are lines of JSON, because an agent may run code that
the model wrote.
"""

import asyncio
import contextlib
import functools
import inspect
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any

import psutil

from forge.data.rewards.outcome import describe, finite
from forge.rollouts.certificates import load_certificates_lazily
from forge.runtime.guard import start_guard
from forge.types import Row
from forge.util.imports import import_object
from forge.util.signals import ignore_stop_signals
from forge.util.tasks import stop_thread
from forge.util.text import printable, shorten

_TAIL_BYTES = 1 << 20


class CommandFailedError(Exception):
    """An agent's program ended with a status other than 0."""


async def run_command(command: list[str], row: Row, base_url: str, api_key: str) -> str | None:
    """Be the agent that runs a program. Returns its last line of output."""
    environment = os.environ | {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key, "PATH": search_path()}
    # Files, unlike pipes, never make us wait for something that the program has left running.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        given.write(json.dumps(row.columns, default=str).encode() + b"\n")
        given.seek(0)
        process = subprocess.Popen(
            command, stdin=given, stdout=out, stderr=err, env=environment, start_new_session=True
        )
        try:
            status = await asyncio.to_thread(process.wait)
        finally:
            _kill_descendants(process.pid, api_key)
        if status:
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise CommandFailedError(printable(": ".join(filter(None, [ending, _last_line(err)]))[:500]))
        return _last_line(out)


def search_path() -> str:
    """Where a command is looked for. `python` is the one that runs Forge, activated or not."""
    return os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


def _kill_descendants(group: int, api_key: str) -> None:
    """Those that have left the process group are known by the key that they inherit."""
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get("OPENAI_API_KEY") == api_key:
                process.kill()


def _last_line(file: IO[bytes]) -> str | None:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return file.read().decode(errors="replace").rstrip().rpartition("\n")[2] or None


class _AgentThread(threading.Thread):
    """One sample's agent. An async one has an event loop to itself."""

    def __init__(self, fn: Callable[..., Any], arguments: bytes, reply: Callable[[str, Any], None]) -> None:
        super().__init__(daemon=True)
        self._fn, self._arguments, self._reply = fn, arguments, reply
        self._task: asyncio.Task[Any] | None = None

    def run(self) -> None:
        try:
            result = self._fn(**pickle.loads(self._arguments))
            if inspect.isawaitable(result):
                result = asyncio.run(self._await(result))
        except CommandFailedError as error:
            return self._reply("failed", str(error))
        except BaseException as error:  # sys.exit() too
            return self._reply("failed", describe(error))
        if result is None or isinstance(result, str):
            self._reply("done", result)
        elif (reward := finite(result)) is not None:
            self._reply("done", reward)
        else:
            self._reply("failed", f"returned {shorten(result)}, not text, a finite number or None")

    def cancel(self, by_force: bool) -> None:
        """Cancel its task. An exception in the thread also ends a loop, which would slow the others."""
        if self._task and not by_force:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        else:
            stop_thread(self)

    async def _await(self, result: Any) -> Any:
        self._task = asyncio.current_task()
        return await result


def serve() -> None:
    """Be a worker: carry out the driver's orders until it ends."""
    ignore_stop_signals()
    load_certificates_lazily()
    descriptor = int(sys.argv[1])
    del sys.argv[1:]  # an agent's file may parse them
    os.set_inheritable(descriptor, False)
    connection, sending = socket.socket(fileno=descriptor), threading.Lock()
    threads: dict[int, _AgentThread] = {}

    def reply(number: int, status: str, value: Any) -> None:
        threads.pop(number, None)
        with sending, contextlib.suppress(OSError, ValueError):
            connection.sendall(json.dumps([number, status, value]).encode() + b"\n")

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # this process ends by being killed
    orders = connection.makefile("rb")
    with contextlib.suppress(EOFError, OSError):
        number, guard, source = pickle.load(orders)
        start_guard(*guard)
        try:
            fn = import_object(source) if isinstance(source, str) else pickle.loads(source)
        except BaseException as error:
            return reply(number, "failed", describe(error))
        reply(number, "done", None)
        while True:
            number, order, payload = pickle.load(orders)
            if order == "run":
                thread = threads[number] = _AgentThread(fn, payload, functools.partial(reply, number))
                thread.start()
            elif order == "ping":
                reply(number, "done", None)
            else:
                with contextlib.suppress(KeyError):  # it has just ended
                    threads[number].cancel(by_force=payload)

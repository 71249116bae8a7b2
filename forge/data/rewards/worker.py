"""A process that runs rewards, and the driver's handle on it.

Requests are pickled. Replies are JSON, because a reward may run code that the model wrote.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from typing import Any

from forge.data.rewards.calling import Reward, Traits
from forge.data.rewards.outcome import TIMED_OUT, Outcome, describe
from forge.data.rewards.signature import Facts
from forge.errors import ConfigError
from forge.util.imports import import_object

_START_SECONDS = 300.0  # a reward may load a model when it is imported
_MAX_REPLY_BYTES = 2**26
_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"

Spec = tuple[str, str | bytes, dict[str, Any], float]
"""A reward's name, its import path or pickle, its arguments and its time limit."""


class WorkerLostError(Exception):
    """The process hung or died, and is gone."""


class RewardWorker:
    """Starts when first needed, and again after it was lost."""

    def __init__(self, specs: list[Spec]) -> None:
        self._specs = specs
        self._process: subprocess.Popen[bytes] | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def start(self) -> list[Traits]:
        """Load the rewards."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)]
            # In a session of its own, Ctrl-C doesn't reach it, and its children can be killed along with it.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True
            )
        try:
            self._streams = await asyncio.open_unix_connection(sock=ours, limit=_MAX_REPLY_BYTES)
            reply = await self._ask(self._specs, _START_SECONDS)
            if isinstance(reply, str):
                raise ConfigError(reply)
        except BaseException as error:
            self.stop()
            if isinstance(error, WorkerLostError):
                raise ConfigError(f"Loading the rewards failed: it {error}.") from None
            raise
        return [Traits(*traits) for traits in reply]

    async def run(self, reward: int, samples: list[Facts], seconds: float) -> list[Outcome]:
        if self._process is not None and self._process.poll() is not None:
            self.stop()  # it died while idle, through no fault of these samples
        if self._process is None:
            await self.start()
        return [Outcome(*outcome) for outcome in await self._ask((reward, samples), seconds)]

    def stop(self) -> int | None:
        """Kill it with everything that it started, and return its exit status."""
        process, streams, self._process, self._streams = self._process, self._streams, None, None
        if streams:
            streams[1].transport.abort()
        if process is None:
            return None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=5)
        return process.returncode

    async def _ask(self, request: Any, seconds: float) -> Any:
        assert self._streams
        reader, writer = self._streams
        try:
            async with asyncio.timeout(seconds):
                writer.write(pickle.dumps(request))
                return json.loads(await reader.readline())
        except TimeoutError:
            self.stop()
            raise WorkerLostError(TIMED_OUT) from None
        except (OSError, ValueError):
            status = self.stop() or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerLostError(f"ended its process ({cause})") from None
        except BaseException:  # cancelled: its late reply must not be taken for the next request's
            self.stop()
            raise


def serve(descriptor: int) -> None:
    """The worker's side."""
    _die_with_driver()
    os.set_inheritable(descriptor, False)
    with socket.socket(fileno=descriptor).makefile("rwb") as channel, asyncio.Runner() as runner:

        def reply(value: Any) -> None:
            sys.stdout.flush()  # what a reward printed would be lost when the process is killed
            channel.write(json.dumps(value).encode() + b"\n")
            channel.flush()

        with contextlib.suppress(EOFError, ConnectionError):
            try:
                rewards = [_load(*spec) for spec in pickle.load(channel)]
            except ConfigError as error:
                return reply(str(error))
            reply([reward.traits for reward in rewards])
            while True:
                index, samples = pickle.load(channel)
                reply(rewards[index](samples, runner))


def _load(name: str, source: str | bytes, args: dict[str, Any], timeout: float) -> Reward:
    try:
        fn = import_object(source) if isinstance(source, str) else pickle.loads(source)
        return Reward(fn, args, timeout)
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, ConfigError) else f"{describe(error)}. Check its `fn` and `args`."
        raise ConfigError(f"The reward '{name}' can't be loaded: {cause}") from None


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

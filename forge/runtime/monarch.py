"""The Monarch runtime: each host's share of a mesh is a Monarch process mesh of `Worker`s."""

import asyncio
import atexit
import contextlib
import functools
import os
import re
import signal
import socket
from typing import Any

import monarch.actor
from monarch.actor import Actor, ProcMesh, default_bootstrap_cmd, endpoint, this_host

from forge.runtime.base import Host, Procs, Runtime
from forge.runtime.loop import in_background
from forge.runtime.monarch_internals import reread_environment
from forge.runtime.wire import Reply, failure
from forge.runtime.worker import Worker
from forge.util.logging import get_logger

logger = get_logger(__name__)


class MonarchRuntime(Runtime):
    def __init__(self) -> None:
        # Monarch's own hook interrupts the driver. Forge's meshes notice their faults themselves.
        monarch.actor.unhandled_fault_hook = lambda failure: logger.debug("Monarch reports: %s", failure)
        # By default it takes ten seconds to say what killed a process.
        os.environ.setdefault("HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY", "1s")
        reread_environment()
        self._host = _ThisHost(socket.gethostname())

    async def driver_host(self) -> Host:
        return self._host


class _ThisHost(Host):
    async def spawn(self, procs: int, env: dict[str, str]) -> Procs:
        command = default_bootstrap_cmd().with_env(env)
        return WorkerMesh(this_host().spawn_procs({"procs": procs}, name="forge", bootstrap_command=command))


class _WorkerActor(Actor):
    def __init__(self) -> None:
        self._worker = Worker()

    @endpoint(explicit_response_port=True, instrument=False)
    async def handle(self, port: Any, message: tuple[Any, ...]) -> None:
        """Returns at once, so calls overlap. `concurrent_endpoint` would do the same, more slowly."""
        in_background(self._answer(port, message))

    async def _answer(self, port: Any, message: tuple[Any, ...]) -> None:
        try:
            port.send(await self._worker.handle(message))
        except Exception as error:  # of the sending: the worker raises none
            port.send(failure(error))


class WorkerMesh(Procs):
    def __init__(self, procs: ProcMesh) -> None:
        self._procs = procs
        _shut_down_patiently_at_exit()
        actors = procs.spawn("forge", _WorkerActor)
        self._endpoints = [actors.slice(procs=index).handle for index in range(procs.size())]

    def send(self, index: int, message: tuple[Any, ...]) -> asyncio.Future[Reply]:
        try:
            return self._endpoints[index].call_one(message).as_asyncio()
        except Exception as error:  # a mesh that is known to be dead refuses at once
            refused = asyncio.get_running_loop().create_future()
            refused.set_exception(error)
            return refused

    async def stop(self) -> None:
        async def release() -> None:
            await self._procs.stop()

        await asyncio.wait([in_background(release())], timeout=1)  # a lost host would take a minute

    def explain(self, error: BaseException) -> str:
        if killed := re.search(r"(?:signal |sig=)(\d+)", str(error)):
            name = signal.Signals(int(killed[1])).name
            return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")
        return super().explain(error)


@functools.cache
def _shut_down_patiently_at_exit() -> None:
    """Runs before Monarch's own handler, which allows a second and prints a traceback on a busy machine."""

    @atexit.register
    def shut_down() -> None:
        with contextlib.suppress(TimeoutError):
            monarch.actor.shutdown_context(host_timeout=0.3).get(timeout=3)

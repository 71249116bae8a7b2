"""One place in a service, filled by one mesh after another."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from forge.controller.placement import place
from forge.controller.service.messages import Answer, Request
from forge.errors import ReplicaDiedError, ServiceUnavailableError
from forge.runtime.loop import in_background
from forge.runtime.mesh import Mesh
from forge.runtime.wire import Reply
from forge.util.logging import get_logger

if TYPE_CHECKING:
    from forge.controller.service.service import Service

logger = get_logger(__name__)

RETRIES = 4  # of one call; few enough that a call that kills its replica leaves the service alive
_STABLE_SECONDS = 60  # of good health, after which earlier failures are forgiven
_MAX_BACKOFF_SECONDS = 4
_REPORT_SECONDS = 1


class Replica:
    """Its `state` is starting, healthy, restarting, draining, failed or stopped."""

    def __init__(self, service: "Service", index: int) -> None:
        self.index = index
        self.name = f"{service.name} replica {index}" if service.supervised else service.name
        self.state = "starting"
        self.load = 0
        self.restarts = 0
        self.error: Exception | None = None
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Resolves when it first serves, or is given up."""
        self._service = service
        self._options = service.options
        self._report: dict[str, Any] = {}
        self._reporting: asyncio.Task[None] | None = None
        self._drained: asyncio.Event | None = None
        self._stopping = False
        self._cleanup: asyncio.Task[None] | None = None
        self.mesh = self._new_mesh()
        self._supervisor = in_background(self._supervise())

    async def call(self, request: Request) -> Answer:
        endpoint, source = request.endpoint, f"{request.endpoint.name} on {self.name}"
        on_reply = functools.partial(_pass_on, request.on_reply, source) if request.on_reply else None
        serial, timeout = not endpoint.concurrent, self._options.call_timeout
        replies = await self.mesh.call(endpoint.name, request.arguments, serial, timeout, on_reply)
        return Answer(source, replies)

    def release(self) -> None:
        """Undo `load += 1`."""
        self.load -= 1
        if self._drained and not self.load:
            self._drained.set()

    async def status(self) -> dict[str, Any]:
        if self.state in ("healthy", "draining"):
            # One that can't answer now keeps its last report, and isn't asked again until it has.
            if self._reporting is None or self._reporting.done():
                self._reporting = in_background(self._refresh_report())
            await asyncio.wait([self._reporting], timeout=_REPORT_SECONDS)
        return self._report | {
            "replica": self.index,
            "state": self.state,
            "hosts": self.mesh.hosts,
            "pids": self.mesh.pids if self.mesh.alive else [],
            "load": self.load,
            "restarts": self.restarts,
            "error": self.error and str(self.error),
        }

    async def drain(self) -> None:
        """Take no more calls, finish the present ones, and stop."""
        if self.state == "healthy" and self.load:
            self._drained = asyncio.Event()
            self._set_state("draining")
        if self._drained:
            await self._drained.wait()
        await self.stop()

    async def stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._set_state("stopped")
            self._supervisor.cancel()
        await asyncio.wait([self._supervisor])
        if self._cleanup:
            await asyncio.wait([self._cleanup])
        self._settle()

    async def _supervise(self) -> None:
        failures, limit = 0, self._options.max_restarts if self._service.supervised else 0
        while True:
            try:
                if await self._run_mesh() > _STABLE_SECONDS:
                    failures = 0
                self.error = ReplicaDiedError(self.mesh.ended.result())
            except Exception as error:
                self.error = error
            # A constructor that raises on its first try will do so again.
            hopeless = not self.started.done() and not isinstance(self.error, ReplicaDiedError)
            if hopeless or failures >= limit or self.state == "draining":
                if self.started.done() and self._service.supervised:
                    logger.error("%s Giving up on %s.", self.error, self.name)
                self._set_state("failed")
                self._settle()
                return
            logger.warning("%s Restarting %s.", self.error, self.name)
            self._set_state("restarting")
            await asyncio.sleep(backoff(failures))
            failures += 1
            self.restarts += 1
            self.mesh, self._report, self._reporting = self._new_mesh(), {}, None

    async def _run_mesh(self) -> float:
        """Start a mesh and serve until it fails. Returns the seconds that it served."""
        service, mesh, served = self._service, self.mesh, False
        held = contextlib.AsyncExitStack()
        try:
            hosts = await held.enter_async_context(place(self.name, self._options, service))
            held.push_async_callback(lambda: mesh.stop(teardown=served))
            try:
                async with asyncio.timeout(self._options.start_timeout) as deadline:
                    await mesh.start(service.blueprint, hosts, self.index, self.restarts)
                    patience = self._options.wait_timeout if self.restarts else 0
                    async with service.state.replayed_on(self, patience):
                        await self._refresh_report()
                        if served := mesh.alive:
                            self._set_state("healthy")
                            self._settle()
            except TimeoutError:
                if not deadline.expired():
                    raise
                raise ServiceUnavailableError(
                    f"{self.name} didn't start within start_timeout ({self._options.start_timeout:g} s)."
                ) from None
            since = time.monotonic()
            await asyncio.shield(mesh.ended)
            return time.monotonic() - since
        finally:
            self._cleanup = in_background(held.aclose())
            await asyncio.shield(self._cleanup)

    async def _refresh_report(self) -> None:
        with contextlib.suppress(ReplicaDiedError):
            [self._report] = await self.mesh.ask("report", {0: ()})

    def _new_mesh(self) -> Mesh:
        return Mesh(self.name, self._options.hang_timeout, on_failure=self._on_failure)

    def _on_failure(self) -> None:
        if self.state == "healthy":
            self._set_state("restarting" if self._service.supervised else "failed")

    def _set_state(self, state: str) -> None:
        self.state = state
        self._service.router.wake()

    def _settle(self) -> None:
        if not self.started.done():
            self.started.set_result(None)


def backoff(failures: int) -> float:
    """Seconds before a restart. The first is immediate."""
    return min(2**failures - 1, 4 * _MAX_BACKOFF_SECONDS) / 4


def _pass_on(on_reply: Callable[[Answer], object], source: str, rank: int, reply: Reply) -> None:
    on_reply(Answer(source, {rank: reply}))

"""A set of replicas of one actor class. A plain actor is the same with one replica and no restarts."""

import asyncio
import atexit
import contextlib
import itertools
import uuid
from typing import Any

from forge.controller.options import Options
from forge.controller.placement import check_placement
from forge.controller.service.messages import Answer, Request
from forge.controller.service.replica import RETRIES, Replica
from forge.controller.service.router import Router, Session
from forge.controller.service.state import State
from forge.errors import ConfigError, ReplicaDiedError, ServiceUnavailableError
from forge.runtime import cluster
from forge.runtime.loop import control_loop, in_background
from forge.runtime.mesh import Blueprint
from forge.types import LauncherConfig

__all__ = ["uuid"]  # programs that name weight versions import it from here

_EXIT_SECONDS = 8

running: set["Service"] = set()


class Service:
    def __init__(self, actor_class: type, options: Options, tp_size: int, supervised: bool) -> None:
        self.name = options.mesh_name or actor_class.__name__
        self.actor_class = actor_class
        self.options = options
        self.tp_size = tp_size
        self.supervised = supervised
        self.replicas: list[Replica] = []
        self.router = Router(self.name, options, self.replicas)
        self.state = State(self.replicas, self._wait_for_health)
        self.blueprint: Blueprint
        self._indices = itertools.count()
        self._deployment = contextlib.AsyncExitStack()
        self._scaling = asyncio.Lock()
        self._stopping: asyncio.Task[None] | None = None

    async def start(
        self, arguments: bytes, deployment: contextlib.AbstractAsyncContextManager[dict[str, str]]
    ) -> None:
        options = self.options
        check_placement({self.name: options})
        running.add(self)
        try:
            async with self._scaling:
                env = await self._deployment.enter_async_context(deployment)
            if self.tp_size < 1 or options.world_size % self.tp_size:
                raise ConfigError(
                    f"{self.name} has {options.world_size} rank(s), "
                    f"which is not a multiple of its tensor-parallel size, {self.tp_size}."
                )
            self.blueprint = Blueprint(self.actor_class, arguments, options.procs, self.tp_size, env)
            await self.scale(options.num_replicas)
        except BaseException:
            await self.shutdown()
            raise
        # Exit handlers run last first, and this one needs the runtime, whose own is registered by now.
        atexit.unregister(_shutdown_at_exit)
        atexit.register(_shutdown_at_exit)

    async def route(self, request: Request, session: Session | None) -> Answer:
        for _ in range(RETRIES if request.endpoint.idempotent else 0):
            with contextlib.suppress(ReplicaDiedError):
                return await self._call(await self.router.acquire(session), request)
        return await self._call(await self.router.acquire(session), request)

    async def fanout(self, request: Request) -> list[Answer]:
        """Skips the queue of routed calls."""
        if request.endpoint.sets_state:
            return await self.state.set(request)
        for _ in range(RETRIES if request.endpoint.idempotent else 0):
            if answers := await self._call_all(request, spare_deaths=True):
                return answers
        return await self._call_all(request, spare_deaths=False)

    async def status(self) -> list[dict[str, Any]]:
        return await asyncio.gather(*(replica.status() for replica in self.replicas))

    async def scale(self, count: int) -> None:
        async with self._scaling:
            if self._stopping:
                raise ServiceUnavailableError(f"{self.name} was shut down.")
            # Keep the healthy ones, the oldest first.
            usable = [replica for replica in self.replicas if replica.state in ("healthy", "restarting")]
            kept = sorted(usable, key=lambda replica: replica.state != "healthy")[:count]
            if len(kept) < count:
                check_placement({self.name: self.options.model_copy(update={"num_replicas": count})})
                kept += await self._add(count - len(kept))
            await asyncio.gather(*(self._remove(replica) for replica in self.replicas if replica not in kept))

    async def shutdown(self) -> None:
        self._stopping = self._stopping or in_background(self._stop())
        await asyncio.shield(self._stopping)

    async def _add(self, count: int) -> list[Replica]:
        """All of them start, or none stays."""
        added = [Replica(self, next(self._indices)) for _ in range(count)]
        self.replicas += added
        try:
            for started in asyncio.as_completed([replica.started for replica in added]):
                await started
                if self._stopping:
                    raise ServiceUnavailableError(f"{self.name} was shut down.")
                for replica in added:
                    if replica.state == "failed" and replica.error:
                        raise replica.error
        except BaseException:
            await asyncio.gather(*(self._remove(replica) for replica in added))
            raise
        return added

    def _remove(self, replica: Replica) -> asyncio.Future[None]:
        async def remove() -> None:
            await replica.drain()
            if replica in self.replicas:
                self.replicas.remove(replica)

        return asyncio.shield(in_background(remove()))

    async def _call(self, replica: Replica, request: Request) -> Answer:
        try:
            return await replica.call(request)
        finally:
            self.router.release(replica)

    async def _call_all(self, request: Request, spare_deaths: bool) -> list[Answer]:
        async def call(replica: Replica) -> Answer | None:
            replica.load += 1
            try:
                return await self._call(replica, request)
            except ReplicaDiedError:
                if not spare_deaths:
                    raise
                return None

        await self._wait_for_health()
        replicas = self.router.healthy()
        # With one replica no task is needed, which keeps an actor's calls quick.
        answers = await asyncio.gather(*map(call, replicas)) if replicas[1:] else [await call(replicas[0])]
        return [answer for answer in answers if answer]

    async def _wait_for_health(self) -> None:
        if not self.supervised and self.replicas[0].state == "failed":
            raise ReplicaDiedError(await asyncio.shield(self.replicas[0].mesh.ended))
        await self.router.wait_for_health()

    async def _stop(self) -> None:
        try:
            await asyncio.gather(*(replica.stop() for replica in self.replicas))
            await self.state.close()
            async with self._scaling:
                await self._deployment.aclose()
        finally:
            running.discard(self)


async def shutdown_all() -> None:
    try:
        for outcome in await asyncio.gather(*(s.shutdown() for s in running), return_exceptions=True):
            if outcome:
                raise outcome
    finally:
        await cluster.use_launcher(LauncherConfig())


def _shutdown_at_exit() -> None:
    with contextlib.suppress(TimeoutError):  # the guards end whatever is left
        asyncio.run_coroutine_threadsafe(shutdown_all(), control_loop()).result(_EXIT_SECONDS)

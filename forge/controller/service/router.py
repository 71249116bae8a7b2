"""Which replica takes a call, and the queue of calls that none can take yet."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from forge.controller.options import Options
from forge.controller.service.replica import Replica
from forge.errors import ServiceUnavailableError


@dataclass
class Session:
    replica: Replica | None = None


class _Waiter(NamedTuple):
    granted: asyncio.Future[Replica | None]
    """Its replica, or None when it should look at the service's health again."""
    session: Session | None


class Router:
    def __init__(self, name: str, options: Options, replicas: list[Replica]) -> None:
        self._name = name
        self._options = options
        self._replicas = replicas
        self._last_index = -1
        self._queue: OrderedDict[object, _Waiter] = OrderedDict()
        self._changed = asyncio.Event()

    def healthy(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.state == "healthy"]

    async def wait_for_health(self) -> None:
        """Return once a replica is healthy. Raise if none can be, or none is within the wait timeout."""
        deadline = time.monotonic() + self._options.wait_timeout
        while not self.healthy():
            if not any(replica.state in ("starting", "restarting") for replica in self._replicas):
                raise self._unavailable("has no replica left")
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._changed.wait()
            except TimeoutError:
                waited = f"had no healthy replica for wait_timeout ({self._options.wait_timeout:g} s)"
                raise self._unavailable(waited) from None

    async def acquire(self, session: Session | None) -> Replica:
        """A replica with room, first come first served. Pass it to `release` afterwards."""
        if not self._queue and (replica := self._take(self._with_room(), session)):
            return replica
        ticket = object()
        try:
            while True:
                granted: asyncio.Future[Replica | None] = asyncio.get_running_loop().create_future()
                self._queue[ticket] = _Waiter(granted, session)  # a ticket keeps its place
                self._grant()
                if not granted.done():
                    await self.wait_for_health()
                if replica := await granted:
                    return replica
        except BaseException:
            if granted.done() and not granted.cancelled() and (replica := granted.result()):
                self.release(replica)
            raise
        finally:
            del self._queue[ticket]

    def release(self, replica: Replica) -> None:
        replica.release()
        if self._queue:
            self._grant()

    def wake(self) -> None:
        """Call when a replica's state has changed."""
        self._changed.set()
        self._changed.clear()
        self._grant()
        if not self.healthy():
            for granted, _ in self._queue.values():
                if not granted.done():
                    granted.set_result(None)

    def _grant(self) -> None:
        candidates = self._with_room()
        for granted, session in self._queue.values():
            if not candidates:
                return
            if not granted.done() and (replica := self._take(candidates, session)):
                granted.set_result(replica)
                candidates = self._with_room()

    def _with_room(self) -> list[Replica]:
        return [replica for replica in self.healthy() if replica.load < self._options.max_in_flight]

    def _take(self, candidates: list[Replica], session: Session | None) -> Replica | None:
        if session and session.replica and session.replica.state == "healthy":
            candidates = [replica for replica in candidates if replica is session.replica]
        if not candidates:
            return None
        by_load = self._options.routing == "least_loaded"
        # Among equals, the next after the last one picked.
        replica = min(candidates, key=lambda r: (by_load and r.load, r.index <= self._last_index, r.index))
        self._last_index = replica.index
        replica.load += 1
        if session:
            session.replica = replica
        return replica

    def _unavailable(self, problem: str) -> ServiceUnavailableError:
        if all(replica.state == "stopped" for replica in self._replicas):
            return ServiceUnavailableError(f"{self._name} was shut down.")
        errors = [replica.error for replica in self._replicas if replica.error]
        return ServiceUnavailableError(f"{self._name} {problem}. {errors[-1] if errors else ''}".strip())

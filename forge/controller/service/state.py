"""State-setting calls: keeping every replica, present or future, on the last one that succeeded."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from forge.controller.service.messages import Answer, Request
from forge.controller.service.replica import RETRIES, Replica
from forge.errors import ForgeError, ReplicaDiedError
from forge.runtime.loop import in_background

_REPLAY_SECONDS = 1


class State:
    def __init__(self, replicas: list[Replica], wait_for_health: Callable[[], Awaitable[None]]) -> None:
        self._replicas = replicas
        self._wait_for_health = wait_for_health
        self._current: dict[str, tuple[Request, contextlib.AsyncExitStack]] = {}  # by endpoint, oldest first
        self._waiting: Request | None = None
        self._order = asyncio.Lock()  # one call at a time, in the order made
        self._changing = asyncio.Lock()  # a replica joins before a change or after it, never during

    async def set(self, request: Request) -> list[Answer]:
        """All replicas end up with the new state or all with the old. Once begun, it can't be cancelled."""
        await self._order.acquire()
        setting = in_background(self._set(request))
        setting.add_done_callback(lambda _: self._order.release())
        return await asyncio.shield(setting)

    @contextlib.asynccontextmanager
    async def replayed_on(self, replica: Replica, patience: float) -> AsyncIterator[None]:
        """Bring a new replica up to date. The state stays as it is until the block ends."""
        deadline = time.monotonic() + patience
        while True:
            async with self._changing:
                failed = await self._replay(replica)
                if not failed:
                    yield
                    return
            request, answer = failed
            # What a call holds can be lost with a host. Then only a newer call helps, so wait for one.
            if not request.hold or time.monotonic() > deadline:
                answer.check()
            await asyncio.sleep(_REPLAY_SECONDS)

    async def close(self) -> None:
        async with self._order:
            while self._current:
                _, (_, hold) = self._current.popitem()
                await hold.aclose()

    async def _replay(self, replica: Replica) -> tuple[Request, Answer] | None:
        """Gives the call that failed, if one did. A newer one that is waiting for a replica may stand in."""
        for name, (request, _) in self._current.items():
            answer = await replica.call(request)
            if not answer.succeeded and self._waiting and self._waiting.endpoint.name == name:
                answer = await replica.call(self._waiting)
            if not answer.succeeded:
                return request, answer
        return None

    async def _set(self, request: Request) -> list[Answer]:
        async with contextlib.AsyncExitStack() as hold:
            if request.hold:
                await hold.enter_async_context(request.hold)
            for _ in range(1 + RETRIES):  # until a replica lives to answer
                self._waiting = request
                try:
                    await self._wait_for_health()
                finally:
                    self._waiting = None
                async with self._changing:
                    if answers := await self._apply(request):
                        if all(answer.succeeded for answer in answers):
                            await self._commit(request, hold.pop_all())
                        return answers
        raise ReplicaDiedError(f"Every replica that was sent {request.endpoint.name} died or hung over it.")

    async def _apply(self, request: Request) -> list[Answer]:
        replicas = [replica for replica in self._replicas if replica.state in ("healthy", "draining")]
        answers = await asyncio.gather(*(_attempt(replica, request) for replica in replicas))
        answered = {replica: answer for replica, answer in zip(replicas, answers, strict=True) if answer}
        if not all(answer.succeeded for answer in answered.values()):
            changed = [r for r, answer in answered.items() if any(ok for ok, _ in answer.replies.values())]
            await asyncio.gather(*(self._undo(replica, request.endpoint.name) for replica in changed))
        return list(answered.values())

    async def _undo(self, replica: Replica, name: str) -> None:
        """Replay the old state if there is one to replay; otherwise only a fresh start gives it back."""
        mesh, answers = replica.mesh, []
        if name in self._current:
            answers = [await _attempt(replica, request) for request, _ in list(self._current.values())]
        if not answers or not all(answer and answer.succeeded for answer in answers):
            mesh.fail(f"was stopped, because it took a {name} that failed elsewhere")

    async def _commit(self, request: Request, hold: contextlib.AsyncExitStack) -> None:
        superseded = self._current.pop(request.endpoint.name, None)
        self._current[request.endpoint.name] = request, hold
        if superseded:
            _, old_hold = superseded
            await old_hold.aclose()


async def _attempt(replica: Replica, request: Request) -> Answer | None:
    """None if the replica is lost over it; its replacement gets the state when it joins."""
    mesh = replica.mesh
    try:
        return await replica.call(request)
    except ReplicaDiedError:
        return None
    except ForgeError:  # out of time, so there is no telling which state it has
        mesh.fail(f"hung: it didn't finish {request.endpoint.name} within call_timeout")
        return None

"""What callers hold. Arguments are pickled and results unpickled here, on the caller's own loop."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextvars import ContextVar
from typing import Any, NoReturn

from forge.controller import dispatch
from forge.controller.endpoints import Endpoint, endpoints_of
from forge.controller.service.messages import Answer, Request
from forge.controller.service.router import Session
from forge.controller.service.service import Service
from forge.errors import ConfigError
from forge.runtime.loop import send_off, submit
from forge.util.logging import get_logger
from forge.util.pickling import dumps
from forge.util.schema import suggest

logger = get_logger(__name__)

_sessions: ContextVar[dict[Service, Session]] = ContextVar("forge_sessions")


class _Adverbs:
    def __init__(self, service: Service, endpoint: Endpoint) -> None:
        self._service = service
        self._endpoint = endpoint

    def __repr__(self) -> str:
        adverbs = [name for name in vars(type(self)) if not name.startswith("_")]
        return f"<endpoint {self._service.name}.{self._endpoint.name}: use .{', .'.join(adverbs)}>"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"An endpoint is called through an adverb. This is {self!r}.")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name if name.startswith("_") else f"There is no .{name} on {self!r}.")

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        endpoint, service = self._endpoint, self._service
        hold = endpoint.holds(*args, **kwargs) if endpoint.holds else None
        arguments = dispatch.scatter(endpoint, args, kwargs, service.options.world_size, service.tp_size)
        return Request(endpoint, arguments, hold)

    def _refuse_state_setting(self, instead: str) -> None:
        if self._endpoint.sets_state:
            raise ConfigError(f"{self._endpoint.name} sets state, which all must share. Use {instead}.")

    def _gather(self, answer: Answer) -> Any:
        return dispatch.gather(self._endpoint, answer.values(), self._service.tp_size)


class ActorEndpoint(_Adverbs):
    async def call(self, /, *args: Any, **kwargs: Any) -> dict[int, Any]:
        """Call every rank; returns each rank's value."""
        [answer] = await submit(self._service.fanout(self._request(args, kwargs)))
        return answer.values()

    async def call_one(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call every rank; returns rank 0's value, or the gathered result if the arguments were spread."""
        [answer] = await submit(self._service.fanout(self._request(args, kwargs)))
        return self._gather(answer)

    async def choose(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call one rank, picked at random, with the arguments as they are."""
        self._refuse_state_setting("call")
        rank = _random.randrange(self._service.options.world_size)
        [answer] = await submit(self._service.fanout(Request(self._endpoint, {rank: dumps((args, kwargs))})))
        return answer.values()[rank]

    def broadcast(self, /, *args: Any, **kwargs: Any) -> Awaitable[None]:
        """Call every rank without waiting for them; an error is logged. Awaiting this is optional."""
        send_off(self._broadcast(self._request(args, kwargs)))
        return _Sent()

    async def stream(self, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """Call every rank; yields their values as they arrive."""
        self._refuse_state_setting("call")
        request, loop = self._request(args, kwargs), asyncio.get_running_loop()
        arrived: asyncio.Queue[Answer | None] = asyncio.Queue()
        request.on_reply = lambda answer: loop.call_soon_threadsafe(arrived.put_nowait, answer)
        calling = submit(self._service.fanout(request))
        calling.add_done_callback(lambda _: arrived.put_nowait(None))
        try:
            while answer := await arrived.get():
                [value] = answer.values().values()
                yield value
            await calling
        finally:
            calling.cancel()

    async def _broadcast(self, request: Request) -> None:
        try:
            (await self._service.fanout(request))[0].check()
        except Exception as error:
            logger.error("A broadcast of %s failed: %s", self._endpoint.name, error)


class ServiceEndpoint(_Adverbs):
    async def route(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call one replica; returns rank 0's value, or the gathered result if the arguments were spread."""
        self._refuse_state_setting("fanout")
        session = _sessions.get({}).get(self._service)
        return self._gather(await submit(self._service.route(self._request(args, kwargs), session)))

    async def fanout(self, /, *args: Any, **kwargs: Any) -> list[dict[int, Any]]:
        """Call every healthy replica; returns each one's values by rank."""
        answers = await submit(self._service.fanout(self._request(args, kwargs)))
        return [answer.values() for answer in answers]


class Handle:
    _adverbs: type[_Adverbs]

    def __init__(self, service: Service) -> None:
        self._service = service
        self._endpoints = endpoints_of(service.actor_class)
        vars(self).update({name: self._adverbs(service, e) for name, e in self._endpoints.items()})

    async def status(self) -> list[dict[str, Any]]:
        """Each replica's state, hosts, pids, load and restarts, with the actor's own `report()`."""
        return await submit(self._service.status())

    async def shutdown(self) -> None:
        """Stop the processes. Calls that are still running raise."""
        await submit(self._service.shutdown())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        owner = self._service.actor_class
        hint = "Mark it with @endpoint." if hasattr(owner, name) else suggest(name, self._public_endpoints())
        raise AttributeError(f"{owner.__name__} has no endpoint '{name}'. {hint}")

    def __repr__(self) -> str:
        service = self._service
        states = ", ".join(replica.state for replica in service.replicas) or "stopped"
        return (
            f"<{type(self).__name__} {service.name}: {states}; {service.options.world_size} rank(s) each; "
            f"endpoints: {', '.join(self._public_endpoints())}>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"The handle of {self._service.name} works only in the driver. Send results instead.")

    def _public_endpoints(self) -> list[str]:
        return sorted(name for name in self._endpoints if not name.startswith("_"))


class ActorHandle(Handle):
    """What `as_actor` returns. It has an attribute for each endpoint."""

    _adverbs = ActorEndpoint

    async def execute_with_func_generator(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        """Run `fn(actor, shard)` on each rank's shard of `batch`, and join the results in order."""
        return await self._execute.call_one(batch, fn)


class ServiceHandle(Handle):
    """What `as_service` returns. It has an attribute for each endpoint."""

    _adverbs = ServiceEndpoint

    async def execute_with_func_generator(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        """Run `fn(actor, shard)` on each rank of one replica, and join the results in order."""
        return await self._execute.route(batch, fn)

    async def scale(self, replicas: int) -> None:
        """Add replicas, which start on the current state, or let some finish their calls and leave."""
        if not isinstance(replicas, int) or replicas < 1:
            raise ConfigError(f"A service needs a whole number of replicas, at least 1, not {replicas!r}.")
        await submit(self._service.scale(replicas))

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        """Route the calls of this task, and of tasks that it starts, to one replica while that lives."""
        token = _sessions.set({**_sessions.get({}), self._service: Session()})
        try:
            yield
        finally:
            _sessions.reset(token)


class _Sent:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()


_random = random.Random()  # leaves the user's seeded stream alone

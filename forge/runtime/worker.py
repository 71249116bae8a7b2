"""What runs in each process of a mesh: one plain object, and the rules for calling it."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from forge.runtime import network
from forge.runtime.base import visible_gpus
from forge.runtime.guard import Address, start_guard
from forge.runtime.ranks import Place
from forge.runtime.wire import Reply, failure
from forge.util.imports import without_gc
from forge.util.pickling import dumps

call_id: contextvars.ContextVar[int] = contextvars.ContextVar("forge_call_id")
"""Inside an endpoint, a number that is the same on every rank of the call, and on no other call."""


class Worker:
    """Async methods run on the loop that calls `handle`; the constructor and sync ones on a single thread."""

    def __init__(self) -> None:
        self._actor: Any = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="forge-actor")
        self._serial = asyncio.Lock()
        self._calls: dict[int, asyncio.Task[Any]] = {}
        self._next = 0
        self._early: dict[int, asyncio.Event] = {}

    async def handle(self, message: tuple[Any, ...]) -> Reply:
        """Run `(number, method of this class, *arguments)`. Messages start in the order of their numbers."""
        number, operation, *arguments = message
        if number != self._next:  # not every runtime delivers in order
            await self._early.setdefault(number, asyncio.Event()).wait()
        self._next += 1
        if self._next in self._early:
            self._early.pop(self._next).set()
        try:
            return True, dumps(await getattr(self, operation)(*arguments))
        except BaseException as error:  # even SystemExit or a cancellation belongs to the caller
            return failure(_from_the_actor_on(error))

    async def attach(self, lifeline: Address, token: str, patience: float) -> int:
        start_guard(lifeline, token, patience)
        return os.getpid()

    async def devices(self) -> list[str]:
        return visible_gpus()

    async def rendezvous(self, peer: str | None) -> tuple[str, int]:
        address = network.own_address(peer)
        return address, network.free_port(address)

    async def prepare(self, env: dict[str, str], folder: str, path: list[str], peer: str | None) -> None:
        """Take on the driver's surroundings, before any of the user's code is imported."""
        os.environ.update(env)
        # Left alone, gloo listens on whatever the host's name resolves to.
        if interface := network.interface_of(network.own_address(peer)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if os.path.isdir(folder):
            os.chdir(folder)
        sys.path[:] = dict.fromkeys([*path, *sys.path])

    async def construct(self, actor_class: type | bytes, arguments: bytes, place: Place) -> None:
        @without_gc()
        def build() -> Any:
            cls: Any = pickle.loads(actor_class) if isinstance(actor_class, bytes) else actor_class
            args, kwargs = pickle.loads(arguments)
            actor = cls.__new__(cls)
            actor._place = place  # before __init__, which may want its rank
            actor.__init__(*args, **kwargs)
            return actor

        self._actor = await self._run(build)
        await self._run(self._actor.setup)

    async def call(self, identifier: int, name: str, serial: bool, arguments: bytes) -> Any:
        call_id.set(identifier)
        self._calls[identifier] = asyncio.current_task()  # type: ignore[assignment]
        try:
            async with self._serial if serial else contextlib.nullcontext():
                args, kwargs = pickle.loads(arguments)
                return await self._run(functools.partial(getattr(self._actor, name), *args, **kwargs))
        finally:
            del self._calls[identifier]

    async def cancel(self, identifier: int) -> None:
        if identifier in self._calls:
            self._calls[identifier].cancel()

    async def report(self) -> dict[str, Any]:
        return dict(self._actor.report())

    async def teardown(self) -> None:
        try:
            await self._run(self._actor.teardown)
        finally:
            sys.stdout.flush()

    def close(self) -> None:
        self._actor = None
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run(self, function: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function()
        running = asyncio.wrap_future(self._thread.submit(contextvars.copy_context().run, _call, function))
        # If the caller is cancelled, nobody else looks at the error, and asyncio would log that.
        running.add_done_callback(lambda _: running.cancelled() or running.exception())
        try:
            result = await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.wait([running])  # a thread can't be interrupted, so it keeps its turn
            raise
        return await result if inspect.iscoroutine(result) else result


def _from_the_actor_on(error: BaseException) -> BaseException:
    """Drop the traceback's frames up to the last one in this file."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        if frame.tb_frame.f_code.co_filename == __file__:
            error.__traceback__ = frame.tb_next
        frame = frame.tb_next
    return error


def _call(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except StopIteration as error:  # an asyncio future refuses it, and would never finish
        raise RuntimeError("The endpoint raised StopIteration.") from error

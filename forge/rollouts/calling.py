"""Call an environment's or a tool's code, which may block or never return."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

from forge.util import tasks


def takes_services(fn: Callable[..., Any]) -> bool:
    try:
        return "services" in inspect.signature(fn).parameters
    except ValueError:  # written in C
        return False


def with_services(fn: Callable[..., Any], services: Mapping[str, Any]) -> Callable[..., Any]:
    """Give a function the run's handles, if it has a parameter for them."""
    return functools.partial(fn, services=services) if takes_services(fn) else fn


def shareable(services: Mapping[str, Any]) -> dict[str, Any]:
    """The handles that other processes may keep: all but the trainer's, which a restart replaces."""
    return {name: handle for name, handle in services.items() if name != "trainer"}


async def call(fn: Callable[..., Any], *args: Any, timeout: float | None) -> Any:
    """Call a sync or async function without blocking the event loop. Raises TimeoutError at the limit."""
    try:
        async with tasks.timeout(timeout) as limit:
            value = fn(*args) if inspect.iscoroutinefunction(fn) else await _in_thread(fn, *args)
            return await value if inspect.isawaitable(value) else value
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"no result after {timeout:g} s") from None
        raise
    except (SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise RuntimeError(repr(error)) from error  # the function's own, which must not end the run


async def _in_thread(fn: Callable[..., Any], *args: Any) -> Any:
    """Unlike `asyncio.to_thread`, a call that never returns holds up neither other calls nor the exit."""
    result: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError, SystemExit):
            try:
                result.set_result(fn(*args))
            except (SystemExit, StopIteration) as error:  # neither can pass through a future
                result.set_exception(RuntimeError(repr(error)))
            except Exception as error:
                result.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(result)
    except asyncio.CancelledError:
        tasks.stop_thread(thread)  # an endless loop would slow the rest of the run
        raise

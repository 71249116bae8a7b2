"""Event loops on threads of their own.

Meshes and services live on one of them, the control loop. So they are supervised while the caller's loop is
blocked, and they outlast it.
"""

import asyncio
import contextlib
import contextvars
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from forge.util.logging import get_logger

T = TypeVar("T")

logger = get_logger(__name__)

_control: asyncio.AbstractEventLoop | None = None
_control_lock = threading.Lock()
_background: set[asyncio.Task[Any]] = set()


def start_loop(name: str) -> asyncio.AbstractEventLoop:
    """A loop that runs until it is stopped, and then cancels its tasks and closes."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            asyncio.set_event_loop(loop)
            loop.run_forever()

    threading.Thread(target=run, name=name, daemon=True).start()
    return loop


def control_loop() -> asyncio.AbstractEventLoop:
    global _control
    with _control_lock:
        _control = _control or start_loop("forge-control")
        return _control


def submit(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> asyncio.Future[T]:
    """Run `work` on another loop, by default the control loop. Cancelling the future cancels it."""
    return _Errand(work, loop or control_loop()).result


def send_off(work: Coroutine[Any, Any, Any]) -> None:
    """Run `work` on the control loop, in its turn among those submitted. The caller needs no loop."""
    context = contextvars.copy_context()
    _post(control_loop(), lambda: context.run(in_background, work))


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that runs to its end even if nobody keeps or awaits it."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _background.remove(task)
    if not task.cancelled() and task.exception():
        logger.debug("%r failed", task, exc_info=task.exception())


class _Errand(Generic[T]):
    """Work that one loop does for another. `_start` and `_finish` run there, and the rest here."""

    _task: asyncio.Task[T]

    def __init__(self, work: Coroutine[Any, Any, T], there: asyncio.AbstractEventLoop) -> None:
        self._work, self._there, self._context = work, there, contextvars.copy_context()
        self.result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.result.add_done_callback(self._cancel)
        _post(there, self._start)

    def _start(self) -> None:
        self._task = self._there.create_task(self._work, context=self._context)
        _background.add(self._task)
        self._task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[T]) -> None:
        _background.remove(task)
        _post(self.result.get_loop(), self._settle)

    def _cancel(self, _: object) -> None:
        _post(self._there, lambda: self._task.cancel())

    def _settle(self) -> None:
        task, result = self._task, self.result
        result.remove_done_callback(self._cancel)
        error = None if task.cancelled() else task.exception()
        if task.cancelled() or result.done():
            result.cancel()
        elif error:
            result.set_exception(error)
        else:
            result.set_result(task.result())


class _Mailbox:
    """Calls for one loop from other threads. Waking a loop is slow, so a burst of them does it once."""

    def __init__(self) -> None:
        self.calls: deque[Callable[[], object]] = deque()
        self.announced = False

    def deliver(self) -> None:
        self.announced = False
        while self.calls:
            self.calls.popleft()()


_mailboxes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox] = weakref.WeakKeyDictionary()


def _post(loop: asyncio.AbstractEventLoop, call: Callable[[], object]) -> None:
    if loop.is_closed():
        return
    mailbox = _mailboxes.get(loop) or _mailboxes.setdefault(loop, _Mailbox())
    mailbox.calls.append(call)
    if not mailbox.announced:
        mailbox.announced = True
        with contextlib.suppress(RuntimeError):  # it has just closed
            loop.call_soon_threadsafe(mailbox.deliver)

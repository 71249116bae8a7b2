"""Notice when one of a rank's background threads or tasks dies, so that the rank doesn't pass for healthy."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

from forge.util.logging import get_logger

logger = get_logger(__name__)

_GRACE_SECONDS = 1  # for somebody to await a task that has raised


class Watchdog:
    """`in_call` is run in a task's context, and says whether the call that started it is still running."""

    def __init__(self, in_call: Callable[[], bool]) -> None:
        self._in_call = in_call
        self._failure: concurrent.futures.Future[str] = concurrent.futures.Future()

    async def failure(self) -> str:
        """Wait for a death, and describe it in words that follow the rank's name."""
        return await asyncio.wrap_future(self._failure)

    def watch_threads(self) -> None:
        """Watch every thread of this process."""

        def on_exception(death: threading.ExceptHookArgs) -> None:
            if death.exc_value and not isinstance(death.exc_value, SystemExit):
                self._report(f"thread {death.thread.name if death.thread else ''}", death.exc_value)

        threading.excepthook = on_exception

    def watch_tasks(self) -> None:
        """Watch the tasks that start on the running loop from now on."""

        def create_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
            task = asyncio.Task(work, loop=loop, **options)
            if inspect.iscoroutine(work):  # not asyncio's own closing of an abandoned generator
                task.add_done_callback(self._check_later)
            return task

        asyncio.get_running_loop().set_task_factory(create_task)

    def _check_later(self, task: asyncio.Task[Any]) -> None:
        if _has_unseen_error(task):
            task.get_loop().call_later(_GRACE_SECONDS, self._check, task)

    def _check(self, task: Any) -> None:
        if self._in_call():  # which may yet await it
            self._check_later(task)
        elif _has_unseen_error(task):
            self._report(f"task {task.get_coro().__qualname__}", task.exception())

    def _report(self, what: str, error: BaseException) -> None:
        logger.error("The background %s died.", what, exc_info=error)
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # the first death is the cause
            self._failure.set_result(f"lost its background {what} to {error!r}")


def _has_unseen_error(task: Any) -> bool:
    """asyncio itself tells only when a task is garbage, and an actor usually keeps its tasks."""
    return task._log_traceback

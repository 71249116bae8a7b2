"""Turn Ctrl-C, SIGTERM and the other requests to stop into a cancellation, so that work can end in order."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

from forge.util.logging import get_logger
from forge.util.signals import heeded_stop_signals, survive_closed_output

T = TypeVar("T")

_INSISTENT = (signal.SIGINT, signal.SIGTERM)  # the others repeat, or come before a SIGTERM, by themselves
_ECHO_SECONDS = 1  # make and timeout pass on a signal that the whole group has had already


class Interrupted(Exception):
    """A signal has stopped the work."""

    def __init__(self, received: signal.Signals) -> None:
        self.signal = received


def _quit(number: int, _: object) -> NoReturn:
    with contextlib.suppress(OSError):
        os.write(2, b"Interrupted.\n")
    os._exit(128 + number)  # an exception would wait for the download's threads


def run_until_signalled(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`, and cancel it at the first signal. A second Ctrl-C or SIGTERM ends the process at once."""
    received: list[signal.Signals] = []
    handled = heeded_stop_signals()

    async def supervise() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)

        def stop(number: signal.Signals) -> None:
            if not received:
                received.append(number)
                get_logger(__name__).info("Stopping. Press Ctrl-C again to quit without saving.")
                task.cancel()
                for each in _INSISTENT if number in _INSISTENT else [signal.SIGINT]:
                    loop.call_later(_ECHO_SECONDS, signal.signal, each, signal.SIG_DFL)

        # Until its first await, the work reads data and downloads models. That blocks the loop, and has
        # nothing to save.
        for number in handled:
            signal.signal(number, _quit)
        await asyncio.sleep(0)
        for number in handled:
            loop.add_signal_handler(number, stop, number)
        return await task

    survive_closed_output()
    try:
        return asyncio.run(supervise())
    except asyncio.CancelledError:
        if received:
            raise Interrupted(received[0]) from None
        raise

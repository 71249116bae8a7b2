"""Call a reward on some responses, one by one or, as TRL does, all at once."""

import asyncio
import inspect
from typing import Any, NamedTuple

from forge.data.rewards.builtin import RegexReward
from forge.data.rewards.outcome import Outcome
from forge.data.rewards.signature import TRL_NAMES, Facts, Signature
from forge.util.text import shorten


class Traits(NamedTuple):
    """What the driver has to know of a reward that it never imports."""

    batched: bool
    is_async: bool
    needed_columns: list[str]
    needs_target: bool
    takes_services: bool


class Reward:
    def __init__(self, fn: Any, args: dict[str, Any], timeout: float) -> None:
        if inspect.isclass(fn):
            fn, args = fn(**args), {}
        self._fn, self._args, self._timeout = fn, args, timeout
        self._signature = Signature(fn, args)
        self._wants_chat = False
        is_async = any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))
        signature = self._signature
        needs_target = signature.needs_target or (
            isinstance(fn, RegexReward) and "answer" in fn.pattern.groupindex
        )
        takes_services = "services" in signature.names
        self.traits = Traits(
            signature.batched, is_async, signature.needed_columns, needs_target, takes_services
        )

    def __call__(self, samples: list[Facts], runner: asyncio.Runner) -> list[Outcome]:
        """One outcome per sample. Plain functions run outside the event loop, so they may start their own."""
        call = self._call_batch if self.traits.batched else self._call_each
        try:
            values = call(samples, runner)
        except (Exception, SystemExit) as error:
            values = [error] * len(samples)
        return [Outcome.of(value) for value in values]

    def _call_each(self, samples: list[Facts], runner: asyncio.Runner) -> list[Any]:
        arguments = map(self._signature.arguments, samples)
        values = [self._fn(*ordered, **named | self._args) for ordered, named in arguments]
        return runner.run(self._settle(values)) if inspect.isawaitable(values[0]) else values

    def _call_batch(self, samples: list[Facts], runner: asyncio.Runner) -> list[Any]:
        """TRL passes chat messages when the dataset has them, and text otherwise."""
        chat = self._wants_chat or samples[0]["is_chat"]
        texts = ("prompt_messages", "response_messages") if chat else ("prompt", "response")
        sources = dict(zip(TRL_NAMES, (*texts, "token_ids"), strict=True))
        rows = [
            self._signature.arguments(facts)[1] | {name: facts[source] for name, source in sources.items()}
            for facts in samples
        ]
        wanted = rows[0].keys() if self._signature.takes_any_name else rows[0].keys() & self._signature.names
        try:
            values = self._fn(**{name: [row[name] for row in rows] for name in wanted} | self._args)
            if inspect.isawaitable(values):
                values = runner.run(asyncio.wait_for(values, self._timeout))
        except TypeError as error:
            if chat or "string indices" not in str(error):
                raise
            self._wants_chat = True  # it was written for a chat dataset, and this one holds plain questions
            return self._call_batch(samples, runner)
        if not hasattr(values, "__len__") or len(values) != len(samples):
            raise ValueError(
                f"expected one reward for each of {len(samples)} completions, got {shorten(values)}"
            )
        return list(values)

    async def _settle(self, calls: list[Any]) -> list[Any]:
        limited = (asyncio.wait_for(call, self._timeout) for call in calls)
        return await asyncio.gather(*limited, return_exceptions=True)

"""Build a reward and call it, inside a worker process."""

import functools
import inspect
import random
import signal
import sys
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from forge.data.rewards.builtin import RegexReward
from forge.data.rewards.outcome import READS_MESSAGES, Outcome, describe, finite
from forge.data.rewards.signature import Signature, Values, may_read_messages
from forge.errors import ConfigError
from forge.util.schema import plain
from forge.util.text import shorten


@dataclass(frozen=True)
class RewardCall:
    """One call of a reward: on one sample or, for a batch reward, on a group."""

    reward: str
    samples: list[Values]
    row: dict[str, Any]
    columns: list[str]
    """The dataset's, which the row may lack some of."""
    step: int
    max_steps: int | None
    seed: int
    chat: bool = False
    """Whether a TRL reward gets chat messages instead of text."""
    probe: bool = False
    """Whether to pass a stand-in response, only to see if a TRL reward reads it as chat messages."""


class Traits(NamedTuple):
    """What the driver has to know of a reward, which it never imports."""

    is_trl: bool
    is_batch: bool
    is_async: bool
    may_read_messages: bool
    takes_services: bool
    needed_columns: list[str]
    needs_target_without: list[str | None]
    by_position: dict[str, str | None]
    """The parameters that always get the value of their place, and which value that is."""
    module: str | None
    """Its name changes when the reward's file is edited."""


class Reward:
    """A user's function with its calling convention."""

    def __init__(self, fn: Any, args: dict[str, Any]) -> None:
        if not callable(fn):
            raise ConfigError(f"it is {shorten(fn)}, not a function or a class.")
        if inspect.isclass(fn):
            fn, args = fn(**args), {}
        elif Signature(fn, args).may_be_factory and not _is_async(fn) and callable(made := fn(**args)):
            fn, args = made, {}
        self._fn, self._args = fn, args
        self._signature = signature = Signature(fn, args)
        compares_answer = isinstance(fn, RegexReward) and "answer" in fn.pattern.groupindex
        self.traits = Traits(
            is_trl=signature.is_trl,
            is_batch=signature.is_batch,
            is_async=_is_async(fn),
            may_read_messages=signature.is_trl and may_read_messages(fn),
            takes_services="services" in signature.names,
            needed_columns=signature.needed_columns,
            needs_target_without=[None] if compares_answer else signature.needs_target_without,
            by_position={name: s.value for name, s in signature.by_position.items() if s.column is None},
            module=getattr(fn, "__module__", None),
        )

    def __call__(
        self, call: RewardCall, services: dict[str, Any]
    ) -> list[Outcome] | Awaitable[list[Outcome]]:
        """Give one outcome for each sample. Call it outside the event loop: a reward may start its own."""
        record = _Record(len(call.samples))
        samples = [sample | record.probe(sample) for sample in call.samples] if call.probe else call.samples
        run = {
            "step": call.step,
            "services": dict(services),
            # TRL counts the steps that are done, and Forge the one under way.
            "trainer_state": SimpleNamespace(global_step=max(call.step - 1, 0), max_steps=call.max_steps),
            "log_metric": record.log_metric,
            "log_extra": record.log_extra,
        }
        try:
            ordered, named = self._signature.arguments(samples, call.row, call.columns, run, call.chat)
            _seed(call.seed)
            result = self._fn(*ordered, **named, **plain(self._args))
            if inspect.isawaitable(result):
                return self._await(result, call, record)
            return self._outcomes(result, call, record)
        except BaseException as error:  # sys.exit() too
            return self._failure(error, call, record)
        finally:
            if not self.traits.is_async:
                signal.alarm(0)  # one that the reward left set would go off in the next call

    async def _await(self, result: Awaitable[Any], call: RewardCall, record: "_Record") -> list[Outcome]:
        try:
            _seed(call.seed)
            return self._outcomes(await result, call, record)
        except BaseException as error:  # a cancellation too: the reward may have raised it by itself
            return self._failure(error, call, record)

    def _outcomes(self, result: Any, call: RewardCall, record: "_Record") -> list[Outcome]:
        if record.read_as_messages:
            return [Outcome(error=READS_MESSAGES)] * len(call.samples)
        values = [result] * len(call.samples)
        if self.traits.is_batch and result is not None:
            values = _one_each(result, len(call.samples))
        if self._signature.is_verl:  # some of verl's graders give (score, details)
            values = [value[0] if isinstance(value, tuple) and value else value for value in values]
        return [
            outcome._replace(extras=record.extras(index) | outcome.extras)
            for index, outcome in enumerate(map(Outcome.of, values))
        ]

    def _failure(self, error: BaseException, call: RewardCall, record: "_Record") -> list[Outcome]:
        message = READS_MESSAGES if record.read_as_messages else describe(error)
        if self.traits.is_trl and not call.chat and "string indices" in message:
            message += ". It gets text; if it was written for chat messages, set `chat: true`"
        return [Outcome(error=message)] * len(call.samples)


class _Record:
    """What a reward did during one call, besides returning."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._logged: dict[str, list[list[float | None]]] = defaultdict(list)
        self.read_as_messages = False

    def log_metric(self, name: str, value: Any) -> None:
        """TRL's way to log one number for a group."""
        self.log_extra(name, [value] * self._samples)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """TRL's way to log a value for each sample."""
        self._logged[str(column)].append([finite(value) for value in _one_each(values, self._samples)])

    def extras(self, sample: int) -> dict[str, float | None]:
        """What was logged for a sample. A name that was logged several times gets the mean."""
        logged: dict[str, list[Any]] = {
            name: [values[sample] for values in calls] for name, calls in self._logged.items()
        }
        return {name: None if None in values else fmean(values) for name, values in logged.items()}

    def probe(self, sample: Values) -> Values:
        """A prompt and a response that notice being read as messages, as in `completion[0]["content"]`."""
        record = self

        class Text(str):
            def __getitem__(self, key: Any) -> str:
                record.read_as_messages |= isinstance(key, str)
                part = super().__getitem__(key)
                return Text(part) if isinstance(key, int) else part

            def __iter__(self) -> Iterator[str]:
                return map(Text, super().__iter__())

            def get(self, key: str, default: Any = None) -> str:
                return self[key]

        return {"prompt": Text(sample["prompt"]), "response": Text("I don't know.")}


def _one_each(values: Any, samples: int) -> list[Any]:
    """List a batch reward's values, which may come as an array, a tensor or a generator."""
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | Set):
        values = list(values)
        if len(values) == samples:
            return values
    raise ValueError(f"expected one value for each of {samples} completions, got {shorten(values)}")


def _is_async(fn: Any) -> bool:
    fn = fn.func if isinstance(fn, functools.partial) else fn
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def _seed(seed: int) -> None:
    """Seed the global generators, so that a reward's draws don't depend on which worker got the call."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)

"""Score groups of responses in worker processes, so that no reward can hang or crash the run."""

import asyncio
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

from forge.data.columns import normalize
from forge.data.rewards.calling import Traits
from forge.data.rewards.config import BUILT_IN, RewardConfig
from forge.data.rewards.outcome import RETURNED_NONE, TIMED_OUT, Outcome
from forge.data.rewards.signature import Facts
from forge.data.rewards.worker import RewardWorker, WorkerLostError
from forge.errors import ConfigError, RewardError
from forge.types import Row, Sample
from forge.util.pickling import dumps
from forge.util.text import printable

_MAX_WORKERS = 8
_RESERVED_NAMES = ("mean", "failed", "environment")


class RewardPool:
    """Use it with `async with`. Entering loads the rewards, and raises ConfigError if one can't be."""

    def __init__(self, configs: Sequence[RewardConfig], workers: int | None = None) -> None:
        self._configs = list(configs)
        self.names = _unique_names(self._configs)
        specs = [
            (name, _source(c), c.args, c.timeout) for name, c in zip(self.names, self._configs, strict=True)
        ]
        # Built-in rewards take microseconds, so more processes would only cost memory.
        built_in = all(isinstance(config.fn, str) and config.fn in BUILT_IN for config in self._configs)
        workers = workers or (1 if built_in else min(os.cpu_count() or 1, _MAX_WORKERS))
        self._workers = [RewardWorker(specs) for _ in range(workers)]
        self._idle: asyncio.LifoQueue[RewardWorker] = asyncio.LifoQueue()
        self._traits: list[Traits] = []
        self._open = False
        self.services: dict[str, Any] = {}
        """The handles, by name, that a reward with a `services` parameter gets. Set them before scoring."""

    @property
    def needs_services(self) -> bool:
        """Whether any reward takes `services`."""
        return any(traits.takes_services for traits in self._traits)

    async def __aenter__(self) -> Self:
        if self._configs:
            self._traits = await self._workers[-1].start()
        self._idle, self._open = asyncio.LifoQueue(), True
        for worker in self._workers:
            self._idle.put_nowait(worker)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._open = False
        for worker in self._workers:
            worker.stop()

    def check(self, columns: Iterable[str], has_target: bool) -> None:
        """Raise ConfigError if a reward has a parameter that none of a dataset's columns supplies."""
        columns = list(columns)
        for name, traits in zip(self.names, self._traits, strict=True):
            if traits.needs_target and not has_target:
                raise ConfigError(
                    f"The reward '{name}' needs a target, but no column of the dataset looks like one "
                    f"(it has: {printable(', '.join(columns))}). Name the column in `answer_field`."
                )
            for parameter in traits.needed_columns:
                if normalize(parameter) not in map(normalize, columns):
                    raise ConfigError(
                        f"The reward '{name}' takes '{parameter}', but the dataset has no such column "
                        f"(it has: {printable(', '.join(columns))}). Rename it, or set it under `args`."
                    )

    async def score(
        self, row: Row, samples: Sequence[Sample], step: int = 0, max_steps: int | None = None
    ) -> None:
        """Score one group in place: set each sample's `reward`, `parts` and `error`."""
        self._require_open()
        samples = [sample for sample in samples if sample.error is None]
        if not samples:
            return
        shared = {"step": step, "services": self.services if self.needs_services else {}}
        facts = [_facts(row, sample) | shared for sample in samples]
        results = await asyncio.gather(*(self._run(index, facts) for index in range(len(self._configs))))
        applying = {
            index: outcomes
            for index, outcomes in enumerate(results)
            if any(o.error != RETURNED_NONE for o in outcomes)
        } or dict(enumerate(results))
        for place, sample in enumerate(samples):
            self._combine(sample, {index: outcomes[place] for index, outcomes in applying.items()})

    async def _run(self, index: int, samples: list[Facts]) -> list[Outcome]:
        """A group goes to a worker whole if the reward gains from that. If it fails whole, the samples are
        tried one by one, so that one bad response doesn't cost the others."""
        traits = self._traits[index]
        if len(samples) > 1 and (traits.batched or traits.is_async):
            outcomes = await self._submit(index, samples)
            if not all(o.lost or (traits.batched and o.raised) for o in outcomes):
                return outcomes
        return [outcome for (outcome,) in await asyncio.gather(*(self._submit(index, [s]) for s in samples))]

    async def _submit(self, index: int, samples: list[Facts]) -> list[Outcome]:
        # An async reward is cancelled at its limit by the worker, which needs a moment to say so.
        seconds = self._configs[index].timeout + (1 if self._traits[index].is_async else 0)
        worker = await self._idle.get()  # each call ahead of this one has a deadline
        try:
            self._require_open()
            return await worker.run(index, samples, seconds)
        except WorkerLostError as error:
            return [Outcome(error=str(error), lost=True)] * len(samples)
        finally:
            self._idle.put_nowait(worker)

    def _require_open(self) -> None:
        if not self._open:
            raise RewardError("The reward pool is not running. Use it inside `async with RewardPool(...)`.")

    def _combine(self, sample: Sample, outcomes: dict[int, Outcome]) -> None:
        parts = dict(sample.parts)
        total = parts.get("environment", 0.0)
        errors = []
        for index, outcome in outcomes.items():
            name, config = self.names[index], self._configs[index]
            if error := outcome.error:
                limit = f" after {config.timeout:g} s (its `timeout`)" if error == TIMED_OUT else ""
                errors.append(f"{name}: {error}{limit}")
                continue
            total += config.weight * outcome.score
            parts |= {name: outcome.score} | {f"{name}/{key}": v for key, v in outcome.extras.items()}
        if not math.isfinite(total):
            errors.append(f"the rewards add up to {total}")
        sample.reward, sample.parts = None if errors else total, parts
        sample.error = "; ".join(errors) or None


def _facts(row: Row, sample: Sample) -> Facts:
    prompt = [{"role": "user", "content": sample.prompt}] if isinstance(sample.prompt, str) else sample.prompt
    replies = sample.messages or [{"role": "assistant", "content": sample.text}]
    question = next((message for message in reversed(prompt) if message["role"] == "user"), prompt[-1])
    return {
        "prompt": question["content"],
        "response": sample.text,
        "target": row.target,
        "prompt_text": sample.prompt_text,
        "messages": prompt + replies,
        "token_ids": sample.token_ids,
        "truncated": sample.truncated,
        "columns": row.columns,
        "is_chat": not isinstance(sample.prompt, str),
        "prompt_messages": prompt,
        "response_messages": replies,
    }


def _unique_names(configs: list[RewardConfig]) -> list[str]:
    names: list[str] = []
    for config in configs:
        name, copies = config.label, 1
        while name in names or name in _RESERVED_NAMES:
            copies += 1
            name = f"{config.label}_{copies}"
        names.append(name)
    return names


def _source(config: RewardConfig) -> str | bytes:
    """An import path, or the pickled callable."""
    if isinstance(config.fn, str):
        return BUILT_IN.get(config.fn, config.fn)
    try:
        return dumps(config.fn)
    except Exception as error:
        raise ConfigError(
            f"The reward '{config.label}' can't be sent to a worker process ({error}). "
            "Put it in a file, and name it as file.py:name."
        ) from None

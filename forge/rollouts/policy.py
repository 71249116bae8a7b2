"""The generator service as rollouts call it, and the samples that its completions add up to."""

import asyncio
import contextlib
import contextvars
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from forge.controller import ServiceHandle
from forge.generation.config import SamplingParams
from forge.observability.stopwatch import Stopwatch
from forge.runtime.mesh import CallTimeoutError
from forge.serving import model
from forge.types import Completion, Episode, Sample
from forge.util.logging import get_logger

logger = get_logger(__name__)

T = TypeVar("T")
GenerateTurn = Callable[[list[int], int], Awaitable[list[Completion]]]
"""Takes a prompt's ids and a seed."""

_TRIES = 3


class Policy:
    """Takes the calls of one set of tasks, each with `params.n` samples.

    Calls go out as they come. In `lockstep` they wait until every unfinished sample has one, and then enter
    the engine together and in order, which makes its rounding the same in every run.
    """

    def __init__(
        self, service: ServiceHandle, params: SamplingParams, tasks: int, lockstep: bool, watch: Stopwatch
    ) -> None:
        self.params, self.watch = params, watch
        self._service, self._lockstep = service, lockstep
        self._unfinished = tasks * params.n
        self._order = itertools.count()
        self._waiting: dict[int, tuple[tuple[list[int], dict[str, Any]], asyncio.Future[Any]]] = {}

    @contextlib.asynccontextmanager
    async def conversation(self, samples: int = 1) -> AsyncIterator[GenerateTurn]:
        """Calls to one replica, each of which gives a completion for each of so many samples."""
        place = next(self._order)

        async def generate(prompt_ids: list[int], seed: int) -> list[Completion]:
            request = prompt_ids, self.params.model_dump() | {"n": samples, "seed": seed}
            if not self._lockstep:
                [completions] = await self._send([request])
                return completions
            answer = asyncio.get_running_loop().create_future()
            self._waiting[place] = request, answer
            await self._send_if_all_are_waiting()
            return await answer

        async with self._service.session():
            yield generate
            self._unfinished -= samples
            await self._send_if_all_are_waiting()

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[model.Generate]:
        """Calls to one replica, from any task, each with its own parameters. They are never in lockstep."""

        async def generate(prompt_ids: list[int], params: dict[str, Any]) -> list[Completion]:
            call = self._send([(prompt_ids, params)])
            [completions] = await asyncio.create_task(call, context=in_session.copy())
            return completions

        async with self._service.session():
            in_session = contextvars.copy_context()
            yield generate

    async def _send_if_all_are_waiting(self) -> None:
        """An error is raised in the last conversation to arrive, whose owner then cancels the others."""
        waiting = [self._waiting[place] for place in sorted(self._waiting)]
        if waiting and sum(params["n"] for (_, params), _ in waiting) == self._unfinished:
            self._waiting.clear()
            requests, answers = zip(*waiting, strict=True)
            for answer, completions in zip(answers, await self._send(list(requests)), strict=True):
                answer.set_result(completions)

    async def _send(self, requests: list[Any]) -> list[list[Completion]]:
        with self.watch("generate"):
            return await retry_timeouts(lambda: self._service.generate_batch.route(requests))


async def retry_timeouts(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat an idempotent call that passes `call_timeout`. Its service replaces a replica that is stuck."""
    for _ in range(_TRIES - 1):
        try:
            return await call()
        except CallTimeoutError as error:
            logger.warning(f"{error} Trying again.")
    return await call()


def add_versions(sample: Sample, completion: Completion) -> None:
    """Note which weights made one of a sample's completions."""
    for version in completion.versions or [completion.generator_version]:
        if sample.versions[-1:] != [version]:
            sample.versions.append(version)


def add_completion(sample: Sample, completion: Completion, episode: Episode) -> None:
    """Append a turn of the model's to a sample, and to the one of its sequences that the prompt extends."""
    sample.text, sample.stop_reason = completion.text, completion.stop_reason
    sample.messages.append({"role": "assistant", "content": completion.text})
    add_versions(sample, completion)
    observed = completion.prompt_ids[len(episode.prompt_ids) + len(episode.token_ids) :]

    def extended(before: list[Any] | None, filler: Any, new: list[Any]) -> list[Any]:
        return [*(before or ()), *[filler] * len(observed), *new]

    episode.token_ids += observed + completion.token_ids
    episode.loss_mask = extended(episode.loss_mask, False, [True] * len(completion.token_ids))
    episode.logprobs = extended(episode.logprobs, 0.0, completion.logprobs)
    if completion.kept_ids is not None:
        episode.kept_ids = extended(episode.kept_ids, [], completion.kept_ids)
    if completion.top_logprobs is not None:
        episode.top_logprobs = extended(episode.top_logprobs, {}, completion.top_logprobs)

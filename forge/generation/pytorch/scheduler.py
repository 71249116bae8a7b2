"""Continuous batching: requests join the batch as room appears, and samples leave it as they finish.

The batch is made of branches, not samples. A request starts as one branch, and splits only where its samples
draw different tokens, so whatever they have in common is computed once.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist

from forge.errors import WeightsError
from forge.generation.config import EngineArgs
from forge.generation.protocol import Request, Sample, with_version
from forge.generation.pytorch.sampler import draw


class Runner(Protocol):
    """A model with a cache. A context stands for the tokens so far, and only the runner looks inside."""

    model: torch.nn.Module
    bytes_per_token: int

    def prefill(self, prompts: list[list[int]], live: list[Any]) -> tuple[torch.Tensor, list[Any]]:
        """Next-token logits and a context for each prompt. Contexts outside `live` may be forgotten."""

    def decode(self, contexts: list[Any], tokens: list[int]) -> tuple[torch.Tensor, list[Any]]:
        """Extend each context by a token. A context may appear twice; those left out may be forgotten."""

    def rest(self) -> None:
        """No context is live: give the cache's memory back, for a trainer that shares the machine."""

    def load(self, name: str, whole: torch.Tensor) -> None:
        """Copy this rank's part of a weight into the model."""


@dataclass(eq=False)
class Job:
    """A request, and its samples as they finish."""

    key: str
    request: Request
    samples: dict[int, Sample] = field(default_factory=dict)

    @property
    def done(self) -> bool:
        return len(self.samples) == self.request.params.n

    @property
    def most_tokens(self) -> int:
        return len(self.request.prompt_ids) + self.request.params.n * self.request.params.max_tokens


@dataclass
class Branch:
    """The samples of one job that have drawn the same tokens so far."""

    job: Job
    streams: dict[int, np.random.Generator]
    context: Any
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int | None] = field(default_factory=list)


class Scheduler:
    def __init__(
        self, runner: Runner, args: EngineArgs, to_text: Callable[[list[int]], str], group: Any = None
    ) -> None:
        self.version: int | None = None
        self.waiting: deque[Job] = deque()
        self.running: list[Branch] = []
        self._runner, self._args, self._to_text, self._group = runner, args, to_text, group

    def abort(self, key: str) -> None:
        self.waiting = deque(job for job in self.waiting if job.key != key)
        self.running = [branch for branch in self.running if branch.job.key != key]

    def step(self, admit: bool) -> None:
        """Prefill the waiting jobs that fit or, if none does, add a token to every running branch."""
        if admit and (jobs := self._admit()):
            prompts = [job.request.prompt_ids for job in jobs]
            logits, contexts = self._runner.prefill(prompts, [branch.context for branch in self.running])
            self.running += self._grow([_trunk(job) for job in jobs], logits, contexts)
        elif self.running:
            last_tokens = [branch.token_ids[-1] for branch in self.running]
            logits, contexts = self._runner.decode([branch.context for branch in self.running], last_tokens)
            self.running = self._grow(self.running, logits, contexts)

    def _admit(self) -> list[Job]:
        """Room is reserved for the worst case, so a running sample is never evicted."""
        jobs: list[Job] = []
        samples = sum(len(branch.streams) for branch in self.running)
        tokens = sum(job.most_tokens for job in {branch.job for branch in self.running})
        prompt_tokens = 0
        while self.waiting:
            job = self.waiting[0]
            samples += job.request.params.n
            tokens += job.most_tokens
            prompt_tokens += len(job.request.prompt_ids)
            full = (
                samples > self._args.max_num_seqs
                or tokens * self._runner.bytes_per_token > self._args.kv_cache_memory_bytes
                or (jobs and prompt_tokens > self._args.max_num_batched_tokens)
            )
            if full and (jobs or self.running):  # an oversized job runs alone
                break
            jobs.append(self.waiting.popleft())
        return jobs

    def _grow(self, branches: list[Branch], logits: torch.Tensor, contexts: list[Any]) -> list[Branch]:
        """Draw a token for every sample, and return the branches that go on."""
        uniforms = [[stream.random() for stream in branch.streams.values()] for branch in branches]
        tokens, logprobs = draw(logits, [branch.job.request.params for branch in branches], uniforms)
        if self._group:  # ranks may round differently, and must never part ways
            dist.broadcast(tokens, group_src=0, group=self._group)
        grown = []
        rows = zip(branches, contexts, tokens.tolist(), logprobs.tolist(), strict=True)
        for branch, context, *draws in rows:
            versions = with_version(branch.versions, self.version)
            children: dict[int, Branch] = {}
            for (index, stream), token, logprob in zip(branch.streams.items(), *draws, strict=False):
                if math.isnan(logprob):
                    raise WeightsError(f"The model's logits are not finite on version {self.version}.")
                if token not in children:
                    history = [*branch.token_ids, token], [*branch.logprobs, logprob]
                    children[token] = Branch(branch.job, {}, context, *history, versions)
                children[token].streams[index] = stream
            grown += [child for child in children.values() if not self._finish(child)]
        return grown

    def _finish(self, branch: Branch) -> bool:
        params, tokens = branch.job.request.params, branch.token_ids
        # A token holds at least a byte, so a string that has just been completed lies within this tail.
        stopped = tokens[-1] in params.stop_token_ids or any(
            stop in self._to_text(tokens[-len(stop.encode()) - 1 :]) for stop in params.stop
        )
        if not stopped and len(tokens) < params.max_tokens:
            return False
        for index in branch.streams:
            history = list(tokens), list(branch.logprobs), list(branch.versions)
            branch.job.samples[index] = Sample(*history, "stop" if stopped else "length")
        return True


def _trunk(job: Job) -> Branch:
    params = job.request.params
    assert params.seed is not None
    return Branch(job, {i: np.random.default_rng([params.seed, i]) for i in range(params.n)}, None)

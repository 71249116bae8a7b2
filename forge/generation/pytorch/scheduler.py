"""Continuous batching: requests join the batch as room appears, and completions leave it as they finish.

The batch is made of branches. A request starts as one branch, and splits only where its completions draw
different tokens, so whatever they have in common is computed once.
"""

import bisect
import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist

from forge.errors import WeightsError
from forge.generation.config import EngineArgs
from forge.generation.protocol import Output, Request, Weights
from forge.generation.pytorch.sampler import draw
from forge.models.families import rotary_switch
from forge.util.logging import get_logger

logger = get_logger(__name__)


class Runner(Protocol):
    """A model with a cache. A context stands for the tokens so far, and only the runner looks inside."""

    model: Any

    def prefill(self, prompts: list[list[int]], live: list[Any]) -> tuple[torch.Tensor, list[Any]]:
        """Return each prompt's next-token logits and context. Contexts outside `live` may be forgotten."""

    def decode(
        self, contexts: list[Any], tokens: list[int], live: list[Any]
    ) -> tuple[torch.Tensor, list[Any]]:
        """Extend each context by a token. One may appear twice; those in neither list may be forgotten."""

    def cache_bytes(self, prompt_tokens: int, new_tokens: int, branches: int) -> int:
        """The most memory that the contexts of one prompt's branches take."""

    def release_cache(self) -> None:
        """Free the cache while no context is live, for a trainer that shares the machine."""

    def load(self, weights: Weights) -> None:
        """Copy this rank's part of each weight into the model."""


@dataclass(eq=False)
class RequestState:
    """A request in the scheduler, and its outputs by index as they finish."""

    call_id: str
    request: Request
    outputs: dict[int, Output] = field(default_factory=dict)

    @property
    def done(self) -> bool:
        return len(self.outputs) == self.request.params.n


@dataclass
class Branch:
    """The completions of one request that have drawn the same tokens so far."""

    state: RequestState
    streams: dict[int, np.random.Generator]
    """Each completion's random numbers, by its index."""
    context: Any = None
    """None while nothing of it is cached."""
    output: Output = field(default_factory=Output)

    @property
    def length(self) -> int:
        return len(self.state.request.prompt_ids) + len(self.output.token_ids)


class Scheduler:
    """Decides what each step of a runner computes, and draws the tokens."""

    def __init__(
        self,
        runner: Runner,
        args: EngineArgs,
        to_text: Callable[[list[int]], str],
        process_group: Any = None,
    ) -> None:
        self.version: int | None = None
        self.waiting: deque[RequestState] = deque()
        self.running: list[Branch] = []
        self._runner, self._args, self._to_text, self._process_group = runner, args, to_text, process_group
        self._rotary_switch = rotary_switch(runner.model.config) or math.inf
        self._has_warned = False

    def abort(self, call_id: str) -> None:
        """Drop the requests of a call."""
        self.waiting = deque(state for state in self.waiting if state.call_id != call_id)
        self.running = [branch for branch in self.running if branch.state.call_id != call_id]

    def step(self, admit: bool) -> None:
        """Prefill the waiting requests that fit or, if none does, add a token to every running branch."""
        if admit and (admitted := self._admit()):
            self.running += self._advance([_first_branch(state) for state in admitted], self.running)
        elif self.running:
            count = self._count_that_fit()
            for paused in self.running[count:]:
                paused.context = None
            self.running = self._advance(self.running[:count], []) + self.running[count:]

    def _admit(self) -> list[RequestState]:
        """Take the waiting requests whose worst case fits, so that a running one is never evicted."""
        admitted: list[RequestState] = []
        sequences = sum(len(branch.streams) for branch in self.running)
        cache_bytes = sum(map(self._worst_case, {branch.state for branch in self.running}))
        prompt_tokens = 0
        while self.waiting:
            state = self.waiting[0]
            sequences += state.request.params.n
            cache_bytes += self._worst_case(state)
            prompt_tokens += len(state.request.prompt_ids)
            full = (
                sequences > self._args.max_num_seqs
                or cache_bytes > self._args.kv_cache_memory_bytes
                or (admitted and prompt_tokens > self._args.max_num_batched_tokens)
            )
            if full and (admitted or self.running):  # an oversized request runs alone
                break
            admitted.append(self.waiting.popleft())
        return admitted

    def _worst_case(self, state: RequestState) -> int:
        params = state.request.params
        return self._runner.cache_bytes(len(state.request.prompt_ids), params.max_tokens, params.n)

    def _count_that_fit(self) -> int:
        """How many running branches have room to grow. The rest of an oversized request's wait for them."""
        state, limit = self.running[0].state, self._args.kv_cache_memory_bytes
        if self._worst_case(state) <= limit:
            return len(self.running)
        longest = max(len(branch.output.token_ids) for branch in self.running)
        cost = functools.partial(self._runner.cache_bytes, len(state.request.prompt_ids), longest)
        count = bisect.bisect(range(1, len(self.running) + 1), limit, key=cost)
        if not count and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "One sequence alone exceeds engine_args.kv_cache_memory_bytes (%d). Raise it.", limit
            )
        return max(count, 1)

    def _advance(self, branches: list[Branch], others: list[Branch]) -> list[Branch]:
        """Add a token to each branch, keeping the contexts of `others`. Return the branches that go on."""
        batches = defaultdict(list)
        for branch in branches:
            # Past the switch all of a sequence's keys change, and so would those of others in its batch.
            if branch.length == self._rotary_switch + 1:
                branch.context = None
            batches[branch.context is None, branch.length > self._rotary_switch].append(branch)
        grown: list[Branch] = []
        for kind in list(batches):
            batch = batches.pop(kind)
            live = [
                b.context for b in itertools.chain(others, grown, *batches.values()) if b.context is not None
            ]
            if batch[0].context is None:
                sequences = [b.state.request.prompt_ids + b.output.token_ids for b in batch]
                logits, contexts = self._runner.prefill(sequences, live)
            else:
                last_tokens = [b.output.token_ids[-1] for b in batch]
                logits, contexts = self._runner.decode([b.context for b in batch], last_tokens, live)
            grown += self._grow(batch, logits, contexts)
        return grown

    def _grow(self, branches: list[Branch], logits: torch.Tensor, contexts: list[Any]) -> list[Branch]:
        """Draw a token for every completion, and return the branches that go on."""
        uniforms = [[stream.random() for stream in branch.streams.values()] for branch in branches]
        draws = draw(logits, [branch.state.request.params for branch in branches], uniforms)
        if self._process_group:  # ranks may round differently, and must never part ways
            dist.broadcast(draws.tokens, group_src=0, group=self._process_group)
        tokens, logprobs = draws.tokens.tolist(), draws.logprobs.tolist()
        grown = []
        for i, (branch, context) in enumerate(zip(branches, contexts, strict=True)):
            splits = len(set(tokens[i][: len(branch.streams)])) > 1
            kept_ids, top_logprobs = draws.kept_ids.get(i), draws.top_logprobs.get(i)
            children: dict[int, Branch] = {}
            for index, token, logprob in zip(branch.streams, tokens[i], logprobs[i], strict=False):
                if math.isnan(logprob):
                    raise WeightsError(f"The model's logits are not finite on version {self.version}.")
                if token not in children:
                    output = branch.output.copy() if splits else branch.output
                    output.append(token, logprob, self.version, kept_ids, top_logprobs)
                    children[token] = Branch(branch.state, {}, context, output)
                children[token].streams[index] = branch.streams[index]
            grown += [child for child in children.values() if not self._finish(child)]
        return grown

    def _finish(self, branch: Branch) -> bool:
        """Hand a branch's outputs to its request if it has ended, and say whether it has."""
        params, tokens = branch.state.request.params, branch.output.token_ids
        # A token holds at least a byte, so a string that has just been completed lies within this tail.
        stopped = tokens[-1] in params.stop_token_ids or any(
            stop in self._to_text(tokens[-len(stop.encode()) - 1 :]) for stop in params.stop
        )
        if not stopped and len(tokens) < params.max_tokens:
            return False
        branch.output.stop_reason = "stop" if stopped else "length"
        branch.state.outputs |= {index: branch.output.copy() for index in branch.streams}
        return True


def _first_branch(state: RequestState) -> Branch:
    params = state.request.params
    assert params.seed is not None
    return Branch(state, {i: np.random.default_rng([params.seed, i]) for i in range(params.n)})

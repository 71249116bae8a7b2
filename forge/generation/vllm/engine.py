"""Rank 0 runs vLLM, which starts a worker for each rank of the replica. The others only relay results."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from forge.errors import ActorBrokenError, ConfigError
from forge.generation.config import EngineArgs
from forge.generation.protocol import Request, Sample, Weights, half_loaded, with_version
from forge.generation.vllm import worker
from forge.generation.vllm.startup import check_updatable, start_vllm

_RPC_SECONDS = 1800


class VllmEngine:
    def __init__(
        self, folder: str, skeleton: Any, args: EngineArgs, device: torch.device, shares_gpu: bool
    ) -> None:
        """With several ranks, the default process group must span them."""
        check_updatable(folder, skeleton, device)
        self.version: int | None = None
        self._skeleton = skeleton
        self._ranks = args.tensor_parallel_size
        self._rank = dist.get_rank() if self._ranks > 1 else 0
        self._llm = start_vllm(folder, args, device, shares_gpu) if self._rank == 0 else None
        self._running: set[asyncio.Future[Any]] = set()
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._broken: Exception | None = None

    async def generate(self, key: str, requests: list[Request]) -> list[list[Sample]]:
        for temperature in {request.params.temperature for request in requests}:
            if temperature and not 0.01 <= temperature <= 2:  # below that, it would quietly use 0.01
                raise ConfigError(f"vLLM takes a temperature of 0, or from 0.01 to 2, not {temperature:g}.")
        if not self._llm:
            return [[] for _ in requests]
        while not self._admitting.is_set():
            await self._admitting.wait()
        groups = [
            [asyncio.create_task(self._sample(f"{key}-{r}-{i}", request, i)) for i in range(request.params.n)]
            for r, request in enumerate(requests)
        ]
        tasks = [task for group in groups for task in group]
        self._running.update(tasks)
        try:
            await self._watch(asyncio.gather(*tasks))
            return [[task.result() for task in group] for group in groups]
        finally:
            self._running.difference_update(tasks)
            for task in tasks:
                task.cancel()  # vLLM aborts a request whose stream is cancelled

    async def load(self, weights: Weights, version: int, drain: bool) -> None:
        self._admitting.clear()
        try:
            if drain and self._running:
                await asyncio.wait(self._running)
            await self._watch(self._swap(weights, version))
        finally:
            self._admitting.set()

    async def inspect(self, function: Callable[[torch.nn.Module, dict[str, Any]], Any]) -> Any:
        on_worker = functools.partial(worker.inspect, function)
        return await self._watch(self._on_workers(on_worker, raise_any=False))

    async def close(self) -> None:
        if self._llm:
            self._llm.shutdown(timeout=3)

    async def _watch(self, work: Awaitable[Any]) -> Any:
        """vLLM's processes can die while this one lives. Its calls then fail, or never end."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=1)
                if self._llm and self._llm.errored:
                    raise ActorBrokenError("lost its vLLM engine, whose log is above")
            return task.result()
        finally:
            task.cancel()

    async def _swap(self, weights: Weights, version: int) -> None:
        try:
            if self._llm:
                # Clearing the cache makes running requests recompute their keys with the new weights.
                await self._llm.pause_generation(mode="keep", clear_cache=True)
            self._broken = half_loaded(version)
            await self._on_workers(functools.partial(worker.load, weights, self._skeleton), raise_any=True)
            self.version, self._broken = version, None
        finally:
            if self._llm:
                await self._llm.resume_generation()

    async def _sample(self, name: str, request: Request, index: int) -> Sample:
        """A request for each sample, so that each has its own seed. The prefix cache shares their prompt."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        assert self._llm and request.params.seed is not None
        params = SamplingParams(
            **request.params.model_dump(exclude={"n", "seed", "ignore_eos"}),
            seed=int(np.random.default_rng([request.params.seed, index]).integers(1 << 62)),
            ignore_eos=True,  # the request's stop ids already hold them
            logprobs=0,
            skip_special_tokens=False,
            detokenize=bool(request.params.stop),
            output_kind=RequestOutputKind.DELTA,
        )
        sample = Sample([], [], [], "length")
        async for output in self._llm.generate({"prompt_token_ids": request.prompt_ids}, params, name):
            [new] = output.outputs
            if new.token_ids:
                sample.token_ids += new.token_ids
                sample.logprobs += [
                    top[t].logprob for t, top in zip(new.token_ids, new.logprobs, strict=True)
                ]
                sample.versions = with_version(sample.versions, self.version)
            if new.finish_reason not in (None, "stop", "length"):
                raise RuntimeError(f"vLLM ended a request with '{new.finish_reason}'.")
            sample.stop_reason = new.finish_reason
        if self._broken:
            raise self._broken
        return sample

    async def _on_workers(self, function: Callable[[Any], Any], raise_any: bool) -> Any:
        """Run `function(worker)` on every worker, and return the value of this rank's."""
        replies: list[Any] = [None] * self._ranks
        if self._llm:
            replies = await self._llm.collective_rpc(
                "forge_run", _RPC_SECONDS, (cloudpickle.dumps(function),)
            )
        if self._ranks > 1:
            await asyncio.to_thread(dist.broadcast_object_list, replies, src=0, device=torch.device("cpu"))
        outcomes = [cloudpickle.loads(reply) for reply in replies]
        for _, error in outcomes if raise_any else [outcomes[self._rank]]:
            if error:
                raise error
        return outcomes[self._rank][0]

"""The engine's thread: it takes commands between steps, and keeps tensor-parallel ranks in lockstep."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

import torch
import torch.distributed as dist

from forge.errors import ServiceUnavailableError
from forge.generation.config import EngineArgs
from forge.generation.protocol import Request, Sample, Weights, half_loaded
from forge.generation.pytorch.decoder import Decoder
from forge.generation.pytorch.general import GeneralRunner
from forge.generation.pytorch.scheduler import Job, Runner, Scheduler
from forge.models.loading import (
    check_tensor_parallel,
    compute_dtype,
    load_model,
    named_weights,
    supports_prefix_tree,
)
from forge.util.cores import CoreShare

_IDLE_SECONDS = 60  # rank 0 speaks at least this often, or the others' collective would time out
_TASK_SECONDS = 600


class PytorchEngine:
    def __init__(
        self, folder: str, args: EngineArgs, to_text: Callable[[list[int]], str], device: torch.device
    ) -> None:
        """With tensor parallelism, torch.distributed's default group must span the replica."""
        model = load_model(folder, compute_dtype(args.dtype, device), args.trust_remote_code)
        check_tensor_parallel(model.config, args.tensor_parallel_size, "engine_args.tensor_parallel_size")
        self._group = dist.new_group() if args.tensor_parallel_size > 1 else None
        self._leads = not self._group or dist.get_rank() == 0
        self._device = device
        self._runner: Runner = (
            Decoder(model, device, self._group)
            if supports_prefix_tree(model.config)
            else GeneralRunner(model, device)
        )
        self._scheduler = Scheduler(self._runner, args, to_text, self._group)
        self._cores = CoreShare()
        self._notes: dict[str, Any] = {}
        self._broken: Exception | None = None
        self._commands: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()  # rank 0's count for all
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._draining = False
        self._calls: dict[str, list[Job]] = {}
        self._replies: dict[str, Future[Any]] = {}
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    @property
    def version(self) -> int | None:
        return self._scheduler.version

    async def generate(self, key: str, requests: list[Request]) -> list[list[Sample]]:
        reply = self._replies.setdefault(key, Future())
        self._send("add", key, requests)
        try:
            return await asyncio.wrap_future(reply)
        except asyncio.CancelledError:
            self._send("abort", key)
            raise
        finally:
            self._replies.pop(key, None)

    async def load(self, weights: Weights, version: int, drain: bool) -> None:
        def swap() -> None:
            self._broken = half_loaded(version)
            for name in named_weights(self._runner.model):
                self._runner.load(name, weights.tensor(name))
            self._scheduler.version, self._broken = version, None

        await self._between_steps(swap, drain)

    async def inspect(self, function: Callable[[torch.nn.Module, dict[str, Any]], Any]) -> Any:
        return await self._between_steps(lambda: function(self._runner.model, self._notes), drain=False)

    async def close(self) -> None:
        self._send("stop")
        await asyncio.to_thread(self._thread.join, 5)

    async def _between_steps(self, task: Callable[[], Any], drain: bool) -> Any:
        result: Future[Any] = Future()
        self._tasks.put((task, result))
        self._send("task", drain)
        return await asyncio.wrap_future(result)

    def _send(self, *command: Any) -> None:
        if self._leads:
            self._commands.put(command)

    # Everything below runs on the engine's thread.

    @torch.no_grad()
    def _serve(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        while self._obey(wait=True):
            with self._cores.busy():
                while self._calls or self._draining:
                    self._step()
                    if not self._obey(wait=False):
                        return
            self._runner.rest()

    def _obey(self, wait: bool) -> bool:
        """Carry out the commands that have arrived. False means stop."""
        for command in self._receive(wait):
            match command:
                case "add", key, requests:
                    self._calls[key] = [Job(key, request) for request in requests]
                    self._scheduler.waiting += self._calls[key]
                case "abort", key:
                    self._scheduler.abort(key)
                    self._calls.pop(key, None)
                case "task", True:
                    self._draining = True
                case "task", False:
                    self._run_task()
                case ("stop",):
                    self._fail_all(ServiceUnavailableError("The generator has been shut down."))
                    return False
        return True

    def _receive(self, wait: bool) -> list[tuple[Any, ...]]:
        commands: list[tuple[Any, ...]] = []
        with contextlib.suppress(queue.Empty):
            while self._leads:
                commands.append(self._commands.get(block=wait and not commands, timeout=_IDLE_SECONDS))
        if self._group:
            box = [commands]
            dist.broadcast_object_list(box, group_src=0, group=self._group, device=torch.device("cpu"))
            return box[0]
        return commands

    def _step(self) -> None:
        if self._draining and not self._scheduler.running:
            self._draining = False
            return self._run_task()
        if self._broken:
            return self._fail_all(self._broken)
        self._cores.rebalance()
        try:
            self._scheduler.step(admit=not self._draining)
        except Exception as error:
            return self._fail_all(error)
        for key in [key for key, jobs in self._calls.items() if all(job.done for job in jobs)]:
            samples = [[job.samples[i] for i in sorted(job.samples)] for job in self._calls.pop(key)]
            _settle(self._reply(key).set_result, samples)

    def _run_task(self) -> None:
        task, result = self._tasks.get(timeout=_TASK_SECONDS)
        self._cores.rebalance()
        try:
            _settle(result.set_result, task())
        except Exception as error:
            _settle(result.set_exception, error)

    def _fail_all(self, error: Exception) -> None:
        for key in self._calls:
            self._scheduler.abort(key)
            _settle(self._reply(key).set_exception, error)
        self._calls.clear()

    def _reply(self, key: str) -> Future[Any]:
        """Rank 0's command can reach another rank, and finish, before that rank's own call arrives."""
        return self._replies.get(key, Future()) if self._leads else self._replies.setdefault(key, Future())


def _settle(setter: Callable[[Any], None], outcome: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # the caller has gone
        setter(outcome)

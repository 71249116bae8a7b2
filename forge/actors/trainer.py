"""The actor that learns, and publishes what it has learnt."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from forge.actors._model_actor import ModelActor
from forge.actors._store import weight_store
from forge.controller import endpoint
from forge.controller.options import Options
from forge.training.batching import cost
from forge.training.checkpointer import Checkpointer
from forge.training.config import TrainerConfig
from forge.training.engine import TrainingEngine
from forge.training.export import export_model
from forge.types import Episode
from forge.util.hub import resolve_model
from forge.util.schema import parse
from forge.weights.publisher import Publisher

__all__ = ["RLTrainer"]


class RLTrainer(ModelActor):
    """Takes the keys of a run's `trainer` section. Only `model` is required."""

    def __init__(self, model: str, **settings: Any) -> None:
        self._config = config = parse(TrainerConfig, {"model": model, **settings})
        config.check_ranks(self.world_size)
        self.engine = TrainingEngine(config, self.world_size, self._join_ranks())
        self._checkpointer = Checkpointer(self.engine)
        self._publisher = Publisher(config.carrier, config.keep_versions, config.dcp_path)
        start = config.checkpoint
        if start.initial_load_path and not start.initial_load_in_hf:
            self._checkpointer.load(Path(start.initial_load_path), weights_only=True)

    @endpoint(dispatch="batch", cost=cost)
    def train_step(self, batch: list[Episode]) -> dict[str, Any]:
        """One optimizer step. Every rank returns the metrics of the whole batch."""
        metrics = self.engine.train_step(batch)
        self._release_gpu_cache()
        if self._config.checkpoint.enable and self.engine.step % self._config.checkpoint.interval == 0:
            self._checkpointer.save({})
        return metrics

    @endpoint
    async def push_weights(self, policy_version: int) -> None:
        """Publish a snapshot of the weights, in the compute dtype, under a version that isn't in use."""
        tensors, metadata = self.engine.published()
        await self._publisher.publish(policy_version, tensors, self.engine.dtype, metadata)

    @endpoint
    def save_checkpoint(self, state: dict[str, Any] | None = None, wait: bool = True) -> None:
        """Save to `checkpoint.folder`, with any JSON `state`. Without `wait`, training goes on meanwhile."""
        self._checkpointer.save(state or {})
        if wait:
            self._checkpointer.wait()

    @endpoint
    def wait_for_checkpoint(self) -> None:
        """Until the last save is safe on disk. Raises if it failed."""
        self._checkpointer.wait()

    @endpoint
    def load_checkpoint(self, path: str) -> None:
        """Restore the weights, the optimizer, the step and the random state."""
        self._checkpointer.load(Path(path))

    @endpoint
    def export_model(self, folder: str) -> None:
        """Write the model and its tokenizer in Hugging Face format."""
        export_model(self.engine, Path(folder))

    @classmethod
    @asynccontextmanager
    async def _deployment(cls, options: Options, arguments: dict[str, Any]) -> AsyncIterator[dict[str, str]]:
        if config := cls._preview(TrainerConfig, arguments):
            config.check_ranks(options.world_size)
            await asyncio.to_thread(resolve_model, config.initial_model)
        async with weight_store(options, publishes=True) as environment:
            yield environment | cls._environment(options)

    def report(self) -> dict[str, Any]:
        return {"step": self.engine.step}

    async def teardown(self) -> None:
        await asyncio.to_thread(self._checkpointer.wait)
        await self._publisher.close()

"""The processes of a run: starting them, reporting on them, and stopping them."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from forge.actors.generator import Generator
from forge.actors.reference_model import ReferenceModel
from forge.actors.trainer import RLTrainer
from forge.controller import ActorHandle, ServiceHandle, provisioner
from forge.errors import ReplicaDiedError
from forge.recipes.config import RunConfig
from forge.training.config import ModelConfig
from forge.types import ProvisionerConfig
from forge.util.cores import sharing_cores
from forge.util.logging import get_logger
from forge.util.tasks import together


class Job:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._options = {name: options.model_dump() for name, options in config.meshes.items()}
        self._started: dict[str, Any] = {}
        self._trainer_restarts = 0

    @property
    def policy(self) -> ServiceHandle:
        return self._started["policy"]

    @property
    def trainer(self) -> ActorHandle:
        return self._started["trainer"]

    @property
    def reference(self) -> ServiceHandle | None:
        return self._started.get("reference")

    async def start_policy(self) -> None:
        settings = self._config.policy.model_dump(exclude_unset=True)
        self._started["policy"] = await Generator.options(**self._options["policy"]).as_service(**settings)

    async def start_trainer(self, resuming: bool) -> None:
        """Also replaces one that has died."""
        if "trainer" in self._started:
            await self.trainer.shutdown()
            self._trainer_restarts += 1
        settings, run = self._config.trainer.model_dump(), self._config
        settings["checkpoint"]["enable"] = False  # the loops save, because they know the place in the data
        if resuming and not run.trainer.checkpoint.initial_load_in_hf:
            settings["checkpoint"]["initial_load_path"] = None  # it may be gone by now
        settings["lr_scheduler"]["total_steps"] = run.trainer.lr_scheduler.total_steps or max(1, run.steps)
        settings["seed"] = run.seed if run.trainer.seed is None else run.trainer.seed
        launch = RLTrainer.options(**self._options["trainer"])
        for tries_left in reversed(range(1 + run.actors.trainer.max_restarts)):
            try:
                self._started["trainer"] = await launch.as_actor(**settings)
                return
            except ReplicaDiedError as error:
                if not tries_left:
                    raise
                get_logger(__name__).warning(f"{error} Starting it again.")

    async def start_reference(self) -> None:
        if "reference" in self._options:
            trainer = self._config.trainer
            settings = trainer.model_dump(include=set(ModelConfig.model_fields))
            launch = ReferenceModel.options(**self._options["reference"])
            settings["model"] = trainer.initial_model
            self._started["reference"] = await launch.as_service(**settings)

    async def status(self) -> dict[str, list[dict[str, Any]]]:
        status = {name: await handle.status() for name, handle in list(self._started.items())}
        for replica in status.get("trainer", ()):
            replica["restarts"] = self._trainer_restarts
        return status

    async def stop(self) -> None:
        await together(handle.shutdown() for handle in self._started.values())


@contextlib.asynccontextmanager
async def open_job(config: RunConfig, scratch: Path | None = None) -> AsyncIterator[Job]:
    """With `scratch`, processes that compute on one CPU at the same time divide its cores."""
    job = Job(config)
    async with contextlib.AsyncExitStack() as stack:
        if config.provisioner.launcher != "local":
            await provisioner.init_provisioner(ProvisionerConfig(config.provisioner))
            stack.push_async_callback(provisioner.shutdown)
        overlap = config.max_policy_age > 0 or config.services.policy.num_replicas > 1
        if scratch and overlap and not all(options.with_gpus for options in config.meshes.values()):
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            stack.enter_context(sharing_cores(scratch))
        stack.push_async_callback(lambda: asyncio.shield(job.stop()))
        yield job

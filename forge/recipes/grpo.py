"""A whole run: check, start, resume, train, and leave something to resume from however it ends."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

from forge.data.rewards.pool import RewardPool
from forge.errors import ReplicaDiedError, TrainingError
from forge.models.checkpoint_folder import Checkpoint
from forge.observability.records import read_metrics
from forge.recipes.config import RunConfig
from forge.recipes.folder import RunFolder
from forge.recipes.inputs import load_inputs
from forge.recipes.job import Job, open_job
from forge.recipes.journal import open_journal
from forge.recipes.loops import Loops
from forge.recipes.parts import RunParts
from forge.recipes.preflight import check_training
from forge.util.logging import get_logger
from forge.util.tasks import together
from forge.weights.fetcher import UnreadableVersionError

__all__ = ["run"]

logger = get_logger(__name__)

_STATUS_SECONDS = 0.5


async def run(config: RunConfig) -> list[dict[str, Any]]:
    """Train to `config.steps`, and return the lines of `metrics.jsonl`. Cancelling it saves first."""
    training, held_out = load_inputs(config)
    check_training(config)
    folder = RunFolder(config)
    async with contextlib.AsyncExitStack() as stack:
        rewards = await stack.enter_async_context(RewardPool(config.rewards))
        for prompts in filter(None, (training, held_out)):
            rewards.check(prompts.rows.columns)
        checkpoint = stack.enter_context(folder.claim())
        journal = stack.enter_context(open_journal(config, checkpoint.step if checkpoint else None))
        _point_out_risks(config)
        job = await stack.enter_async_context(_watched_job(config, folder))
        logger.info(f"Starting {config.model} on {len(training.rows):,} rows; writing to {folder.path}.")
        step = await _train(RunParts(config, folder, journal, job, rewards, training, held_out), checkpoint)
    print(journal.summary(step), flush=True)
    return read_metrics(folder.path)


async def _train(parts: RunParts, checkpoint: Checkpoint | None) -> int:
    """Returns the step reached. If the trainer or its pushes are lost, a new one starts from a checkpoint."""
    job, limit = parts.job, parts.config.actors.trainer.max_restarts
    await together([job.start_policy(), job.start_trainer(resuming=bool(checkpoint)), job.start_reference()])
    deaths, furthest = 0, 0
    while True:
        loops = Loops(parts, checkpoint)
        try:
            await loops.run()
            return loops.step
        except BaseException as error:
            [trainer] = await job.trainer.status()
            if trainer["state"] == "healthy":
                await loops.save_before_stopping()
            died = trainer["state"] != "healthy" and isinstance(error, ReplicaDiedError)
            if not died and not isinstance(error, UnreadableVersionError):
                raise
            deaths = 1 if loops.step > furthest else deaths + 1
            if deaths > limit:
                raise TrainingError(f"{error} After {limit} restart(s), the run is no further.") from None
            furthest, checkpoint = max(furthest, loops.step), parts.folder.newest_checkpoint()
            step = checkpoint.step if checkpoint else 0
            logger.warning(f"{error} Restarting the trainer from step {step}.")
        parts.journal.rewind(step)
        await job.start_trainer(resuming=bool(checkpoint))


@contextlib.asynccontextmanager
async def _watched_job(config: RunConfig, folder: RunFolder) -> AsyncIterator[Job]:
    """Keeps `status.json` up to date."""

    async def report() -> None:
        with contextlib.suppress(OSError):  # a full disk is reported by whatever can't do without it
            folder.write("status.json", json.dumps(await job.status(), indent=1) + "\n")

    async def keep_reporting() -> None:
        while True:
            await report()
            await asyncio.sleep(_STATUS_SECONDS)

    async with open_job(config, scratch=folder.path / ".cores") as job:
        reporting = asyncio.create_task(keep_reporting())
        try:
            yield job
        finally:
            reporting.cancel()
            await job.stop()
            await report()


def _point_out_risks(config: RunConfig) -> None:
    params = config.policy.sampling_params
    if params.top_p < 1 or params.top_k > 0:
        logger.warning(
            "With top_p or top_k, tokens are drawn from a cut-off distribution, but the trainer scores them "
            "under the whole one. The importance ratio is then below 1 even on-policy, which biases the loss."
        )
    if not config.weight_sync:
        logger.info("weight_sync is off: generators keep their initial weights, so staleness has no bound.")

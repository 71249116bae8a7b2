"""A whole run: check, start, resume, train, and leave something to resume from however it ends."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from forge.errors import ReplicaDiedError, TrainingError
from forge.harness.config import RunConfig
from forge.harness.evaluation import Evaluator
from forge.harness.folder import RunFolder
from forge.harness.journal import open_journal
from forge.harness.loops import Loops
from forge.harness.plan import Plan, check_training, make_plan
from forge.harness.services import Services, open_services
from forge.harness.tasks import open_scoring
from forge.models.checkpoint_folder import Checkpoint
from forge.models.resolve import resolve_model
from forge.observability.records import is_evaluation, read_metrics
from forge.runtime.mesh import CallTimeoutError
from forge.util.logging import get_logger
from forge.util.tasks import task_group
from forge.util.text import printable, shorten
from forge.weights.fetcher import UnreadableVersionError

logger = get_logger(__name__)

_STATUS_SECONDS = 0.5


async def run(config: RunConfig) -> list[dict[str, Any]]:
    """Train by `config.recipe`, and return the lines of `metrics.jsonl`. Cancelling it saves first."""
    plan = make_plan(config)
    check_training(plan)
    config, folder = plan.config, RunFolder(plan.config, plan.given)
    # Before the first await, while Ctrl-C still ends a download at once.
    resolve_model(config.trainer.initial_model, trust_remote_code=config.trainer.trust_remote_code)
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(open_scoring(plan.sets))
        checkpoint = stack.enter_context(folder.claim())
        if checkpoint:  # format 1 didn't count the rows
            plan.count_steps(
                checkpoint.step, checkpoint.run.get("drawn", checkpoint.step * config.prompts_per_step)
            )
        if _is_finished(plan, folder, checkpoint):
            return read_metrics(folder.path)
        journal = stack.enter_context(open_journal(plan, checkpoint.step if checkpoint else None))
        _point_out_risks(config)
        services = await stack.enter_async_context(_watched_services(plan, folder))
        logger.info(printable(f"Starting {config.model} on {plan.rows:,} rows; writing to {folder.path}."))
        needs_policy = plan.recipe.uses_policy or plan.evaluates_samples
        await services.start(needs_policy, trainer=True, resuming=bool(checkpoint))
        step = await _train(Loops(plan, services, Evaluator(plan, services), folder, journal, checkpoint))
    with contextlib.suppress(OSError):
        print(journal.summary(step, folder.model_step), flush=True)
    return read_metrics(folder.path)


async def _train(loops: Loops) -> int:
    """Run the loops, and return the step reached. A lost trainer is restarted from a checkpoint."""
    services, limit = loops.services, loops.plan.config.actors.trainer.max_restarts
    name, losses, furthest = loops.plan.config.meshes["trainer"].mesh_name, 0, 0
    while True:
        try:
            await loops.run()
            return loops.step
        except BaseException as error:
            [trainer] = await services.trainer.status()
            is_stuck = isinstance(error, CallTimeoutError) and error.mesh_name == name
            is_alive = trainer["state"] == "healthy" and not is_stuck
            if is_alive:
                await loops.save_before_stopping()
            is_lost = is_stuck or (not is_alive and isinstance(error, ReplicaDiedError))
            if not is_lost and not isinstance(error, UnreadableVersionError):
                raise
            losses = 1 if loops.step > furthest else losses + 1
            if losses > limit:
                raise TrainingError(
                    f"{error} After {limit} restart(s), the run has made no progress."
                ) from None
            furthest, checkpoint = max(furthest, loops.step), loops.folder.newest_checkpoint()
            step = checkpoint.step if checkpoint else 0
            logger.warning(f"{error} Restarting the trainer from step {step}.")
        loops.journal.rewind(step)
        await services.start_trainer(resuming=bool(checkpoint))
        loops = replace(loops, checkpoint=checkpoint)


def _is_finished(plan: Plan, folder: RunFolder, checkpoint: Checkpoint | None) -> bool:
    """Say how the run goes on from its checkpoint, and record the settings of any steps that are left."""
    config, step, changes = plan.config, checkpoint.step if checkpoint else 0, "; ".join(folder.changes())
    evaluations = [line for line in read_metrics(folder.path) if is_evaluation(line) and line["step"] <= step]
    if checkpoint and (step >= config.steps or plan.is_out_of_patience(folder.comparable(evaluations))):
        more = "eval.patience" if step < config.steps else "epochs" if config.epochs else "steps"
        logger.info(
            f"The run in {folder.path} is already finished, at step {step}. "
            f"To train on, raise {more}; to start again, choose another output_dir."
        )
        if changes:
            logger.warning(f"No step is trained with the changed settings: {changes}.")
        return folder.finished_at == step  # otherwise its export or its last evaluation is still to do
    if checkpoint:
        logger.info(f"Resuming from {checkpoint.path}.")
        done = {line["step"] for line in evaluations}
        if evaluations_lost := [s for s in range(step) if plan.evaluates_at(s) and s not in done]:
            logger.warning(
                f"There is no evaluation of step(s) {shorten(evaluations_lost)}, and their weights are gone."
            )
        if changes:
            logger.info(f"From step {step + 1} on, these settings change: {changes}.")
        if (before := checkpoint.run["lr"]) != (now := config.trainer.optimizer.lr):
            logger.info(f"The learning rate changes from {before:g} to {now:g}.")
        schedule = config.trainer.lr_scheduler
        if schedule.name != "constant" and not schedule.total_steps:
            logger.info(f"The learning rate now decays toward step {config.steps}.")
        if config.trainer.checkpoint.initial_load_path and "initial_load_path" in changes:
            logger.warning("trainer.checkpoint.initial_load_path has no effect: the run has a checkpoint.")
    folder.record_settings(step)
    return False


@contextlib.asynccontextmanager
async def _watched_services(plan: Plan, folder: RunFolder) -> AsyncIterator[Services]:
    """Open the run's services, and keep `status.json` up to date."""

    async def report() -> None:
        with contextlib.suppress(OSError):  # a full disk is reported by whatever can't do without it
            folder.write("status.json", json.dumps(await services.status(), indent=1, default=str) + "\n")

    async def keep_reporting() -> None:
        while True:
            await report()
            await asyncio.sleep(_STATUS_SECONDS)

    async with open_services(plan.config, plan.handles, plan.sets, folder.path / ".cores") as services:
        try:
            async with task_group() as tasks:
                reporting = tasks.create_task(keep_reporting())
                yield services
                reporting.cancel()
        finally:
            await services.stop()
            await report()


def _point_out_risks(config: RunConfig) -> None:
    policy = config.services.policy
    if not config.policy.reports_kept_tokens(policy.world_size, policy.with_gpus):
        logger.warning(
            "With top_p or top_k, tokens are drawn from a cut-off distribution, and this engine can't say "
            "which it kept. The importance ratio is then below 1 even on-policy, which biases the loss."
        )
    if not config.weight_sync:
        logger.info("weight_sync is off: generators keep their initial weights, so staleness has no bound.")

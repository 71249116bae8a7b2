"""The algorithm: a rollout loop and a training loop, with a buffer between them.

Step s trains the weights of step s - 1, so its prompts may start once the generators have the weights of
step s - 1 - max_policy_age. That one wait bounds staleness, and no sample is made only to be thrown away.
"""

import asyncio
import contextlib
import time
import uuid

from forge.actors.replay_buffer import ReplayBuffer
from forge.errors import CheckpointError, ForgeError, TrainingError
from forge.models.checkpoint_folder import Checkpoint
from forge.observability.stopwatch import Stopwatch
from forge.recipes.batches import Batch, Batches
from forge.recipes.cursor import Cursor
from forge.recipes.evaluation import evaluate
from forge.recipes.parts import RunParts
from forge.util.logging import get_logger
from forge.util.tasks import task_group, to_the_end

logger = get_logger(__name__)

_MOST_SKIPS = 3  # in a row


class Loops:
    """Runs from a checkpoint to the end on one trainer. If that dies, a new trainer gets new loops."""

    def __init__(self, parts: RunParts, checkpoint: Checkpoint | None) -> None:
        self.step = self._first = self._saved = step = checkpoint.step if checkpoint else 0
        self._parts, self._checkpoint = parts, checkpoint
        self._config = config = parts.config
        self._policy, self._trainer = parts.job.policy, parts.job.trainer
        self._cursor = Cursor(parts.training, config.seed, checkpoint.run["data"] if checkpoint else None)
        self._batches = Batches(parts.rollouts(parts.training), parts.job.reference)
        # Both of its users are in this process, so it is too.
        self._buffer = ReplayBuffer(capacity=config.max_policy_age + 1, next_step=step + 1)
        self._steps_of: dict[int | None, int] = {}  # each version has a new name, so none is ever mistaken
        self._served = -float("inf")  # the step whose weights the generators have
        self._changed = asyncio.Condition()
        self._updating: asyncio.Task[None] | None = None
        self._skips = 0
        self._watch, self._last_step_at = Stopwatch(), time.perf_counter()

    async def run(self) -> None:
        if self._checkpoint:
            await self._trainer.load_checkpoint.call(str(self._checkpoint.path))
        async with task_group() as self._tasks:
            self._tasks.create_task(self._rollout_loop())
            self._tasks.create_task(self._training_loop())

    async def save_before_stopping(self) -> None:
        if not self._config.trainer.checkpoint.enable or self.step == self._first:
            return
        try:
            with contextlib.suppress(CheckpointError):  # a write that failed gets another try
                await self._trainer.wait_for_checkpoint.call()
            newest = self._parts.folder.newest_checkpoint()
            self._saved = newest.step if newest else 0
            await self._save()
            await self._trainer.wait_for_checkpoint.call()
            logger.info(f"Saved step {self.step}. Run the same command again to resume.")
        except ForgeError as error:
            logger.warning(f"Step {self.step} could not be saved: {error}")

    async def _save(self) -> None:
        """Start a checkpoint of the present step, unless that's done."""
        if self._config.trainer.checkpoint.enable and self._saved < self.step:
            state = self._parts.folder.identity | {"data": self._cursor.state}
            await self._trainer.save_checkpoint.call(state, wait=False)
            self._saved = self.step

    async def _rollout_loop(self) -> None:
        """Waits only for weights that are fresh enough."""
        for step in range(self._first + 1, self._config.steps + 1):
            async with self._changed:
                while self._served < step - 1 - self._config.max_policy_age:
                    await self._changed.wait()
            self._tasks.create_task(self._roll_out(step))

    async def _roll_out(self, step: int) -> None:
        await self._buffer.add(step, await self._batches.make(self._cursor))

    async def _training_loop(self) -> None:
        """Waits only for a batch."""
        while self.step < self._config.steps:
            await self._publish()
            with self._watch("wait"):
                batch = await self._buffer.sample()
            await to_the_end(self._learn(batch))  # so that a stop finds trainer, data and records in step
            if self.step % self._config.trainer.checkpoint.interval == 0:
                with self._watch("checkpoint"):
                    await self._save()
        await self._save()
        await self._trainer.export_model.call(f"{self._config.output_dir}/model")
        await self._trainer.wait_for_checkpoint.call()
        await self._publish()

    async def _learn(self, batch: Batch) -> None:
        oldest = min((self._steps_of.get(version, 0) for version in batch.versions), default=self.step)
        with self._watch("train"):
            [metrics, *_] = (await self._trainer.train_step.call(batch.episodes)).values()
        now = time.perf_counter()
        metrics |= {"policy/age_max": self.step - oldest, "seconds/step": round(now - self._last_step_at, 4)}
        self.step, self._last_step_at = self.step + 1, now
        self._cursor.mark_trained(batch.positions)
        self._parts.journal.step(metrics | batch.metrics | self._watch.take(), batch.groups)

        self._skips = self._skips + 1 if metrics["skipped"] else 0
        if self._skips == _MOST_SKIPS:
            raise TrainingError(
                f"The loss or its gradient was not finite in {_MOST_SKIPS} steps in a row. "
                "Lower the learning rate, or check the rewards and the loss."
            )
        if self._skips:
            logger.warning(f"Step {self.step} changed nothing: its loss or gradient was not finite.")

    async def _publish(self) -> None:
        """Push the weights. The generators take them, and are evaluated, while training goes on."""
        if self._updating:
            with self._watch("wait"):
                await self._updating
        is_last = self.step >= self._config.steps
        version = None
        if self._config.weight_sync and self._skips:  # the last version holds this step's weights too
            self._steps_of[next(reversed(self._steps_of))] = self.step
        elif self._config.weight_sync or is_last:
            self._steps_of[version := uuid.uuid4().int] = self.step
            with self._watch("push"):
                await self._trainer.push_weights.call(version)
        self._updating = self._tasks.create_task(self._update(self.step, version))

    async def _update(self, step: int, version: int | None) -> None:
        if version is not None:
            with self._watch("update"):
                await self._policy.update_weights.fanout(version)
        # On-policy runs repeat bit for bit, so their samples never share a batch with an evaluation's.
        if step == self._first or self._config.max_policy_age == 0:
            await self._evaluate(step)
            await self._release(step)
        else:
            await self._release(step)
            await self._evaluate(step)

    async def _evaluate(self, step: int) -> None:
        config, journal, held_out = self._config, self._parts.journal, self._parts.held_out
        if not config.eval or not held_out or (step == self._first and journal.has_evaluation(step)):
            return
        if step == 0 or step >= config.steps or (config.weight_sync and step % config.eval.every == 0):
            metrics, groups = await evaluate(self._parts.rollouts(held_out), config.eval)
            journal.evaluation({"step": step, **metrics}, groups)

    async def _release(self, step: int) -> None:
        if step == self._first:
            self._last_step_at = time.perf_counter()
        async with self._changed:
            self._served = step
            self._changed.notify_all()

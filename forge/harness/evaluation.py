"""Measure one step's weights on the held-out rows."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from forge.data.rewards.pool import RewardPool
from forge.errors import ConfigError
from forge.harness.config import RunConfig
from forge.harness.plan import Plan, check_rewards, make_plan
from forge.harness.recipe import Run, StepRecord
from forge.harness.services import Services, open_services
from forge.observability.health import FailureWatch
from forge.observability.summaries import mean, row_scores, summarize
from forge.rollouts.policy import Policy
from forge.rollouts.sampler import Sampler
from forge.types import Episode, Group, Task

_SAMPLES_AT_ONCE = 1024  # for each replica; more would only wait there, against the `call_timeout`
_NOT_OF_THE_MODEL = ("step", "lr", "grad_norm", "skipped")


class Evaluator:
    """Every evaluation of a run has the same tasks, and so draws the same random numbers."""

    def __init__(self, plan: Plan, services: Services, rewards: RewardPool) -> None:
        assert plan.config.eval and plan.held_out
        self._plan, self._services, self._held_out = plan, services, plan.held_out
        self._config, self._settings = plan.config, plan.config.eval
        self._sampler = Sampler(plan.held_out.rollout, rewards, plan.config.steps)
        self._failures = FailureWatch(fatal=False)
        self._skipped: Counter[str] = Counter(too_long=0)
        places = range(len(self._held_out.rows))
        self._tasks = [task for i in places if (task := self._held_out.task(i, f"eval/{i}", self._skipped))]

    async def on_trainer(self, step: int) -> dict[str, Any]:
        """The loss and its metrics, for a recipe that has one without sampling."""
        metrics = {"count": len(self._tasks), **self._skipped}
        if self._plan.evaluates_loss:
            record = StepRecord(step)
            episodes = await self._episodes(record)
            await self._services.add_reference_logprobs(episodes)
            metrics |= record.logged | await self._services.trainer.evaluate.call_one(episodes)
        return {f"eval/{key}": value for key, value in metrics.items() if key not in _NOT_OF_THE_MODEL}

    async def on_policy(
        self, step: int, on_sampled: Callable[[], object] = lambda: None
    ) -> tuple[dict[str, Any], list[Group]]:
        """The rewards of samples, or without rewards what the recipe logs, and the samples behind them.

        Once it has called `on_sampled` or returned, it needs the generators' weights no longer.
        """
        record, settings = StepRecord(step), self._settings
        if not self._config.has_rewards:
            await self._episodes(record)
            metrics = record.logged | summarize(record.groups)
            return {f"eval/{key}": value for key, value in metrics.items()}, record.groups

        params = {"n": settings.samples, "temperature": settings.temperature}
        groups = await self._sample(self._tasks, params, record, on_sampled)
        metrics = {"reward": mean(row_scores(groups).values()), **summarize(groups), **record.watch.take()}
        for part in {name for group in groups for sample in group.attempts for name in sample.parts}:
            metrics[f"reward/{part}"] = mean(row_scores(groups, part).values())
        if metrics["reward/failed"]:
            metrics["reward_of_scored"] = mean(reward for group in groups for reward in group.rewards)
        if settings.samples > 1:
            passed = (any(reward >= settings.pass_reward for reward in group.rewards) for group in groups)
            metrics[f"pass@{settings.samples}"] = mean(passed)
        return {f"eval/{key}": value for key, value in metrics.items()}, groups

    async def _episodes(self, record: StepRecord) -> list[Episode]:
        """What the recipe makes of the held-out tasks."""

        async def sample(tasks: list[Task], params: dict[str, Any], record: StepRecord) -> list[Group]:
            if not self._plan.recipe.samples:
                raise ConfigError("To sample in an evaluation, the recipe needs `samples = True`.")
            return await self._sample(tasks, params | {"n": self._settings.samples}, record)

        run = Run(
            self._config, self._services.handles, record, lambda *_: [], sample, self._held_out.tokenize
        )
        return await self._plan.recipe.batch(run, self._tasks)

    async def _sample(
        self,
        tasks: list[Task],
        changes: dict[str, Any],
        record: StepRecord,
        on_sampled: Callable[[], object] = lambda: None,
    ) -> list[Group]:
        config, groups = self._config, []
        params = config.policy.sampling_params.updated(changes)
        size = max(1, _SAMPLES_AT_ONCE // params.n) * config.services.policy.num_replicas
        for start, end in itertools.pairwise([*range(0, len(tasks), size), len(tasks)]):
            policy = Policy(self._services.policy, params, end - start, config.repeats_exactly, record.watch)
            when_sampled = on_sampled if end == len(tasks) else lambda: None
            groups += await self._sampler.groups(tasks[start:end], policy, record.step, when_sampled)
        for group in groups:
            self._failures.observe(group)
        return groups


async def evaluate_model(config: RunConfig, model: str) -> tuple[dict[str, Any], list[Group]]:
    """Evaluate any model as a run with this config would. Its reference stays the config's initial model."""
    engine_args = config.policy.engine_args.model_copy(update={"model": model})
    start = config.trainer.checkpoint.model_copy(update={"initial_load_path": None})
    changes = {
        "policy": config.policy.model_copy(update={"engine_args": engine_args}),
        "trainer": config.trainer.model_copy(update={"model": model, "lora": None, "checkpoint": start}),
    }
    plan = make_plan(config.model_copy(update=changes))
    assert plan.held_out
    async with (
        RewardPool(config.rewards) as rewards,
        open_services(plan.config, plan.handles, reference=config.trainer.initial_model) as services,
    ):
        check_rewards(rewards, plan.held_out)
        await services.start(plan.evaluates_samples, trainer=plan.evaluates_loss or not config.has_rewards)
        rewards.services = services.shared
        evaluator = Evaluator(plan, services, rewards)
        metrics, groups = await evaluator.on_policy(0) if plan.evaluates_samples else ({}, [])
        return metrics | await evaluator.on_trainer(0), groups

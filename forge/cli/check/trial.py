"""`--sample`: make and train on a small batch of each dataset with the real model, and keep nothing."""

import asyncio
import contextlib
import itertools
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from forge.cli.check.checklist import Checklist
from forge.cli.check.rows import trial_tasks
from forge.data.rewards.pool import RewardPool
from forge.errors import RewardError
from forge.harness.estimate import estimate_memory
from forge.harness.plan import Plan
from forge.harness.recipe import Run, StepRecord
from forge.harness.services import Services, open_services
from forge.harness.tasks import TaskSet
from forge.observability.progress import duration
from forge.observability.stopwatch import Stopwatch
from forge.observability.summaries import mean
from forge.rollouts.policy import Policy
from forge.types import Episode, Group, Task
from forge.util.tasks import task_group
from forge.util.text import shorten

_TASKS, _TASKS_IN_LARGE_MIXTURE = 8, 4


@dataclass
class _Cost:
    """What one task of a dataset takes."""

    making: float
    """Seconds of sampling, rewards and the recipe."""
    training: float
    longest: int
    """The tokens in the longest episode."""


async def try_on_the_model(plan: Plan, pools: list[RewardPool], longest: int, checklist: Checklist) -> None:
    """`longest` is the tokens in the longest row."""
    config, watch, readings = plan.config, Stopwatch(), [0]
    print("\nLoading the model, to try a few rows. Nothing is saved.\n", flush=True)
    async with open_services(config, plan.handles) as services, task_group() as background:
        reading = background.create_task(_keep_reading_memory(readings))
        with watch("start"):
            await services.start(policy="policy" in plan.meshes, trainer=True)
        for pool in pools:
            pool.services = services.shared
        if "policy" in plan.meshes:  # the trainer may start from other weights than the generators
            with watch("sync"):
                await services.trainer.push_weights.call(1)
                await services.policy.update_weights.fanout(1)
        costs = [await _try_dataset(plan, services, tasks, checklist) for tasks in plan.training]
        reading.cancel()
        readings.append(_memory_in_use())
    _show_time(plan, costs, watch.take(), checklist)
    new_tokens = config.policy.sampling_params.max_tokens
    _show_memory(plan, max(longest, *(cost.longest - new_tokens for cost in costs)), max(readings), checklist)


async def _try_dataset(plan: Plan, services: Services, dataset: TaskSet, checklist: Checklist) -> _Cost:
    config, record, drawn = plan.config, StepRecord(1), itertools.cycle(trial_tasks(dataset))

    def take(count: int, record: StepRecord) -> list[Task]:
        return list(itertools.islice(drawn, count))

    async def sample(tasks: list[Task], changes: dict[str, Any], record: StepRecord) -> list[Group]:
        if "policy" not in services.handles:
            await services.start_policy()
        if centering := config.trainer.loss.score_centering:
            changes = {"logprobs": centering} | changes
        params = config.policy.sampling_params.updated(changes)
        policy = Policy(services.policy, params, len(tasks), False, record.watch)
        return await dataset.sampler.groups(tasks, policy, record.step)

    def tokenize(task: Task) -> list[Episode]:
        return dataset.tokenize(task.row)

    tasks = take(_TASKS_IN_LARGE_MIXTURE if plan.training[3:] else _TASKS, record)
    began = time.perf_counter()
    episodes = list(await plan.recipe.batch(Run(config, plan.handles, record, take, sample, tokenize), tasks))
    await services.add_reference_logprobs(episodes)
    made = time.perf_counter()
    if record.groups:
        _show_groups(plan, dataset, record.groups, episodes, checklist)
    metrics = await services.trainer.train_step.call_one(episodes)
    trained = time.perf_counter()

    figures = [f"{metrics['tokens/trained']:,} tokens"]
    measured = {key: metrics.get(key) for key in ("loss", "grad_norm", "logprob_gap")} | record.logged
    figures += [f"{key} {value:.3g}" for key, value in measured.items() if value]
    checklist.show("step", f"trained on {', '.join(figures)}", dataset=dataset.source.name)
    if metrics["skipped"]:
        checklist.warn("The loss or its gradient wasn't finite, so the step changed nothing. Check the loss.")
    longest = max((len(episode.prompt_ids) + len(episode.token_ids) for episode in episodes), default=0)
    return _Cost((made - began) / len(tasks), (trained - made) / len(tasks), longest)


def _show_groups(
    plan: Plan, dataset: TaskSet, groups: list[Group], episodes: list[Episode], checklist: Checklist
) -> None:
    """Show the pass rate, the signal and what was cut off, and warn of whichever would stop learning."""
    samples = [sample for group in groups for sample in group.attempts]
    rewards = [reward for group in groups for reward in group.rewards]
    failed = [sample for sample in samples if sample.error]
    cut_off, with_signal = sum(sample.truncated for sample in samples), sum(not g.all_equal for g in groups)
    name, max_tokens = dataset.source.name, plan.config.policy.sampling_params.max_tokens
    which = f" of '{name}'" if name else ""
    if not rewards:
        raise RewardError(
            f"No sample{which} has a reward. The first, on {groups[0].task.row.source}: {failed[0].error}"
        )

    lines = [f"{len(samples)} samples in {len(groups)} groups, such as {shorten(samples[0].text, 60)}"]
    if dataset.source.has_rewards:
        bar = plan.eval_settings.pass_reward if plan.eval_settings else 1
        passed = sum(reward >= bar for reward in rewards) / len(samples)
        lines.append(f"pass rate {passed:.0%} (a reward of {bar:g} or more); mean reward {mean(rewards):.3g}")
        lines[-1] += f", without {len(failed)} that failed" * bool(failed)
        lines.append(f"signal in {with_signal / len(groups):.0%} of groups (their rewards differ)")
    lengths = mean(len(sample.token_ids) for sample in samples)
    lines.append(f"cut off {cut_off / len(samples):.0%} (at {max_tokens} tokens); mean length {lengths:.0f}")
    checklist.show("sampled", *lines, dataset=name)

    if failed:
        checklist.warn(f"{len(failed)} of {len(samples)} samples{which} have no reward. {failed[0].error}")
    # While enough groups have signal, a model soon learns to finish in time.
    if cut_off == len(samples) or (cut_off > len(samples) / 2 and with_signal < len(groups) / 4):
        checklist.warn(
            f"Most samples{which} are cut off, so they are judged unfinished. Unless the model is to "
            "learn to be brief, raise policy.sampling_params.max_tokens."
        )
    # A teacher, say, gives advantages even where the rewards are all equal.
    if not with_signal and not any(np.any(episode.advantage) for episode in episodes):
        checklist.warn(
            f"No group{which} has any signal: a prompt's samples all get the same reward, so there is "
            "nothing to learn from. Use prompts that the model solves only sometimes, give partial credit, "
            "or start with SFT."
        )


def _show_time(plan: Plan, costs: list[_Cost], seconds: dict[str, float], checklist: Checklist) -> None:
    config = plan.config
    is_weighted = any(tasks.source.weight for tasks in plan.training)
    weights = [(t.source.weight or 1.0) if is_weighted else len(t.rows) for t in plan.training]
    making = config.prompts_per_step * statistics.fmean([cost.making for cost in costs], weights)
    training = config.prompts_per_step * statistics.fmean([cost.training for cost in costs], weights)
    if config.weight_sync and plan.recipe.layout == "prompt":
        training += seconds["seconds/sync"]
    # Sampling and training gain from overlapping only on separate processors.
    policy, trainer = config.meshes["policy"], config.meshes["trainer"]
    share_gpus = policy.gpu_group and policy.gpu_group == trainer.gpu_group
    are_apart = policy.hosts or trainer.hosts or ((policy.with_gpus or trainer.with_gpus) and not share_gpus)
    overlap = are_apart and config.max_policy_age and plan.recipe.layout == "prompt"
    step = max(making, training) if overlap else making + training
    total = duration(seconds["seconds/start"] + step * config.steps)
    checklist.show(
        "time",
        f"about {total} for {config.steps:,} steps of {step:.1f} s, without evaluations and checkpoints",
        "scaled from this trial; larger batches take less for each row, and longer answers more",
    )


def _show_memory(plan: Plan, longest: int, measured: int, checklist: Checklist) -> None:
    sizes, totals = estimate_memory(plan.config, longest), {"main": 0.0, "GPU": 0.0}
    for name, mesh in plan.meshes.items():
        totals["GPU" if mesh.with_gpus else "main"] += (
            sizes.get(name, 0) * mesh.num_replicas * mesh.world_size
        )
    amounts = " and ".join(f"{size / 1e9:.1f} GB of {kind} memory" for kind, size in totals.items() if size)
    estimated = ", ".join(name for name in plan.meshes if name in sizes)
    checklist.show(
        "memory",
        f"about {amounts} with the longest row ({estimated})",
        f"all of this trial's processes on this host peaked at {measured / 1e9:.1f} GB of main memory",
    )


async def _keep_reading_memory(readings: list[int]) -> None:
    while True:
        readings.append(await asyncio.to_thread(_memory_in_use))
        await asyncio.sleep(1)


def _memory_in_use() -> int:
    """The bytes that this process and its descendants hold. On Linux, what they share counts once."""
    total, driver = 0, psutil.Process()
    for process in (driver, *driver.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
    return total

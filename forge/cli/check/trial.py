"""`--sample`: make and train on a small batch of each dataset with the real model, and keep nothing."""

import itertools
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from forge.cli.check.checklist import Checklist
from forge.cli.check.rows import shuffled_tasks
from forge.data.rewards.pool import RewardPool
from forge.errors import RewardError
from forge.harness.estimate import estimate_memory
from forge.harness.plan import Plan
from forge.harness.recipe import Run, StepRecord
from forge.harness.services import Services, open_services
from forge.harness.tasks import TaskSet
from forge.observability.progress import duration
from forge.observability.summaries import mean
from forge.rollouts.policy import Policy
from forge.types import Episode, Group, Task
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
    config, began = plan.config, time.perf_counter()
    print("\nLoading the model, to try a few rows. Nothing is saved.\n", flush=True)
    async with open_services(config, plan.handles) as services:
        await services.start(policy="policy" in plan.meshes, trainer=True)
        starting, syncing = time.perf_counter() - began, 0.0
        for pool in pools:
            pool.services = services.shared
        if "policy" in plan.meshes:
            await services.trainer.push_weights.call(1)
            await services.policy.update_weights.fanout(1)
            syncing = time.perf_counter() - began - starting
        costs = [await _try_dataset(plan, services, tasks, checklist) for tasks in plan.training]
    _show_time(plan, costs, starting, syncing, checklist)
    new_tokens = config.policy.sampling_params.max_tokens
    _show_memory(plan, max(longest, *(cost.longest - new_tokens for cost in costs)), checklist)


async def _try_dataset(plan: Plan, services: Services, dataset: TaskSet, checklist: Checklist) -> _Cost:
    config, record, drawn = plan.config, StepRecord(1), itertools.cycle(shuffled_tasks(dataset))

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
    if cut_off > len(samples) / 2:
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


def _show_time(plan: Plan, costs: list[_Cost], starting: float, syncing: float, checklist: Checklist) -> None:
    config, meshes = plan.config, plan.meshes
    is_weighted = any(tasks.source.weight for tasks in plan.training)
    weights = [(t.source.weight or 1.0) if is_weighted else len(t.rows) for t in plan.training]
    counts = [config.prompts_per_step * weight / sum(weights) for weight in weights]
    making = sum(count * cost.making for count, cost in zip(counts, costs, strict=True))
    training = sum(count * cost.training for count, cost in zip(counts, costs, strict=True))
    training += syncing * (config.weight_sync and (plan.recipe.uses_policy or plan.recipe.layout == "prompt"))
    # The two overlap only where they don't share processors.
    places = {
        (m.with_gpus and (m.gpu_group or n), m.hosts and n)
        for n, m in meshes.items()
        if n in ("policy", "trainer")
    }
    step = max(making, training) if config.max_policy_age and len(places) > 1 else making + training
    checklist.show(
        "time",
        f"about {duration(starting + step * config.steps)} for {config.steps:,} steps of {step:.1f} s, "
        "without evaluations and checkpoints",
        "(scaled from this trial: larger batches take less for each row, and longer answers more)",
    )


def _show_memory(plan: Plan, longest: int, checklist: Checklist) -> None:
    sizes, totals = estimate_memory(plan.config, longest), {"CPU": 0.0, "GPU": 0.0}
    for name, mesh in plan.meshes.items():
        totals["GPU" if mesh.with_gpus else "CPU"] += sizes.get(name, 0) * mesh.num_replicas * mesh.world_size
    amounts = " and ".join(f"{size / 1e9:.1f} GB on {place}s" for place, size in totals.items() if size)
    left_out = ", ".join(
        ["the driver", "the kept weight versions", *(n for n in plan.meshes if n not in sizes)]
    )
    checklist.show("memory", f"about {amounts} at the peak, without {left_out}")

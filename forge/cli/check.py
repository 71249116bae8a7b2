"""Try a config's model folder, data, rewards and placement, without loading any weights."""

import argparse
import asyncio
import itertools
import textwrap
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from forge.cli import run as run_command
from forge.errors import ConfigError, RewardError
from forge.types import Row, Sample
from forge.util.text import printable, shorten

if TYPE_CHECKING:
    from forge.harness.plan import Plan
    from forge.harness.tasks import TaskSet

add_arguments = run_command.add_arguments

_MEASURED_ROWS = 2000


def run(args: argparse.Namespace) -> None:
    from forge.harness.plan import check_training, make_plan
    from forge.recipes.config import read_config

    plan = make_plan(read_config(args.config, args.overrides))
    check_training(plan)
    config = plan.config
    _check_folder(plan)

    from forge.harness.estimate import check_fits, estimate_memory

    _show("model", config.model)
    examples, longest = asyncio.run(_try_sets(plan))
    sizes = estimate_memory(config, longest)
    for name, options in plan.meshes.items():
        processes = f"{options.num_replicas} x {options.world_size} process(es)"
        size = f", about {sizes[name] / 1e9:.1f} GB each" if name in sizes else ""
        _show(name, f"{processes} on {'GPU' if options.with_gpus else 'CPU'}{size}")
    check_fits(config, {name: size for name, size in sizes.items() if name in plan.meshes})
    for tasks, row, opening in examples:
        if tasks.layout != "prompt":
            _show_trained_tokens(tasks, row)
        else:
            print(f"\nThe model is given this for {printable(row.source)}:")
            _quote(opening.prompt_text or "(Unknown without the run's services, which its rollout calls.)")
    print("\nThe config is ready to run.")


def _check_folder(plan: "Plan") -> None:
    from forge.harness.folder import RunFolder

    RunFolder(plan.config, plan.given).check()


async def _try_sets(plan: "Plan") -> tuple[list[tuple["TaskSet", Row, Sample]], int]:
    """Measure each set and try its rewards. Returns an example of each training set, and the longest row."""
    from forge.harness.tasks import open_scoring

    examples, longest = [], 0
    async with open_scoring([*plan.training, *plan.held_out]):
        for tasks in plan.training:
            row, length = _measure("data", tasks)
            opening = await _opening(tasks, row)
            await _try_rewards(tasks, row, opening)
            examples.append((tasks, row, opening))
            longest = max(longest, length)
        for tasks in plan.held_out:
            row, _ = _measure("eval", tasks)
            if tasks.source.rewards and all(
                tasks.source.rewards is not t.source.rewards for t in plan.training if t.is_scored
            ):
                await _try_rewards(tasks, row, await _opening(tasks, row))
    return examples, longest


def _show(label: str, text: str) -> None:
    print(f"{printable(label):<9} {printable(text)}")


def _quote(text: str) -> None:
    print("\n" + textwrap.indent(printable(text), "  | ", lambda _: True))


def _measure(label: str, tasks: "TaskSet") -> tuple[Row, int]:
    """Show the rows' lengths. Returns a row that fits, and the greatest length."""
    rows, indexes = tasks.rows, tasks.sample_indexes(_MEASURED_ROWS)
    skipped: Counter[str] = Counter()
    usable = [task.row for index in indexes if (task := tasks.task(index, index, skipped))]
    usable = usable or [next(row for row in rows if tasks.length(row))]
    lengths = sorted(tasks.length(row) or 0 for row in usable)
    name = f"{tasks.source.name}: " if tasks.source.name else ""
    if tasks.layout == "pair":
        _show(label, f"{name}{len(rows):,} pairs")
    else:
        last_turn = "the last message" if rows[0].target is not None else "no column"
        target = repr(rows.answer_field) if rows.answer_field else last_turn
        _show(label, f"{name}{len(rows):,} rows; prompt from '{rows.prompt_field}', target from {target}")
    what = "prompts" if tasks.layout == "prompt" else "rows"
    _show("", f"{what} have {lengths[len(lengths) // 2]} tokens (median), at most {lengths[-1]}")
    for reason, words in (("too_long", "too long"), ("refused", "refused by the chat template")):
        if skipped[reason]:
            _show("", f"{skipped[reason]:,} of {len(indexes):,} measured are {words}, and will be skipped")
    return usable[0], lengths[-1]


async def _opening(tasks: "TaskSet", row: Row) -> Sample:
    """A sample before the model's first turn, with the prompt that an environment makes of the row."""
    from forge.rollouts.agent import Agent
    from forge.rollouts.environment import MultiTurn

    if not isinstance(tasks.rollout, MultiTurn | Agent):
        return Sample(row.prompt, prompt_text=tasks.renderer_for(row).text(row.prompt))
    if tasks.rollout.needs_services:
        return Sample(row.prompt)
    sample = await (tasks.rollout.rehearse if isinstance(tasks.rollout, Agent) else tasks.rollout.opening)(
        row
    )
    if sample.error and not sample.messages:
        raise ConfigError(f"{row.source}: {sample.error}")
    if sample.error:  # perhaps only because no model wrote the reply
        _show("agent", f"given a canned reply, it fails: {sample.error}")
    return replace(sample, error=None)


async def _try_rewards(tasks: "TaskSet", row: Row, opening: Sample) -> None:
    pool = tasks.sampler.rewards
    if not pool.names or not tasks.is_scored:
        return
    if pool.needs_services:
        return _show("rewards", "not tried, because they call the run's services")
    texts = [str(row.target), "I don't know."] if row.target is not None else ["I don't know."]
    samples = [
        replace(opening, text=text, messages=[{"role": "assistant", "content": text}], parts={})
        for text in texts
    ]
    await pool.score(row, samples, max_steps=tasks.sampler.max_steps)
    for label, sample in zip(("rewards", ""), samples, strict=False):
        parts = ", ".join(f"{name} {value:g}" for name, value in sample.parts.items())
        _show(label, f"{shorten(sample.text, 40)} gets " + (sample.error or f"{sample.reward:g} ({parts})"))
    if all(sample.error for sample in samples):
        raise RewardError(f"The rewards fail on {row.source}: {samples[0].error}")


def _show_trained_tokens(tasks: "TaskSet", row: Row) -> None:
    print(f"\nOf {printable(row.source)}, the tokens between ⟦ and ⟧ are trained:")
    for episode in tasks.tokenize(row):
        trained = [False] * len(episode.prompt_ids) + (episode.loss_mask or [True] * len(episode.token_ids))
        pairs, text = zip(trained, episode.prompt_ids + episode.token_ids, strict=True), ""
        for is_trained, stretch in itertools.groupby(pairs, key=lambda pair: pair[0]):
            piece = tasks.renderer.tokenizer.decode([token for _, token in stretch])
            text += f"⟦{piece}⟧" if is_trained else piece
        _quote(text)

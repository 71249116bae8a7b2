"""Try a config's data, rewards and placement, without loading any weights."""

import argparse
import asyncio
import math
import textwrap
from typing import TYPE_CHECKING

from forge.cli import run as run_command
from forge.errors import RewardError
from forge.util.text import printable, shorten

if TYPE_CHECKING:
    from forge.recipes.config import RunConfig
    from forge.recipes.inputs import Prompts, Task

add_arguments = run_command.add_arguments

_MEASURED_ROWS = 2000


def run(args: argparse.Namespace) -> None:
    from forge.recipes.config import read_config
    from forge.recipes.inputs import load_inputs
    from forge.recipes.preflight import check_training

    config = read_config(args.config, args.overrides)
    training, held_out = load_inputs(config)
    check_training(config)

    from forge.recipes.estimate import estimate_memory

    _show("model", config.model)
    tasks = _measure("data", training)
    if held_out:
        _measure("eval", held_out)
    asyncio.run(_try_rewards(config, [training, *filter(None, [held_out])], tasks[0]))
    for name, size in estimate_memory(config, max(len(task.prompt_ids) for task in tasks)).items():
        options = config.meshes[name]
        processes = f"{options.num_replicas} x {options.world_size} process(es)"
        _show(name, f"{processes} on {'GPU' if options.with_gpus else 'CPU'}, about {size / 1e9:.1f} GB each")
    print(f"\nThe model is given this for {printable(tasks[0].row.source)}:\n")
    print(textwrap.indent(printable(training.renderer.text(tasks[0].row.prompt)), "  | ", lambda _: True))
    print("\nThe config is ready to run.")


def _show(label: str, text: str) -> None:
    print(f"{label:<10}{printable(text)}")


def _measure(label: str, prompts: "Prompts") -> list["Task"]:
    """Rows from all over the file, so that a huge one is as quick as a small one."""
    rows = prompts.rows
    indexes = range(0, len(rows), math.ceil(len(rows) / _MEASURED_ROWS))
    tasks = [task for index in indexes if (task := prompts.task(index, index))]
    tasks = tasks or [next(filter(None, (prompts.task(index, index) for index in range(len(rows)))))]
    lengths = sorted(len(task.prompt_ids) for task in tasks)
    _show(label, f"{len(rows):,} rows; prompt from '{rows.prompt_field}', target from {rows.answer_field!r}")
    too_long = f"{len(indexes) - len(tasks):,} of {len(indexes):,} measured are too long, and will be skipped"
    _show("", f"prompts have {lengths[len(lengths) // 2]} tokens (median), at most {lengths[-1]}; {too_long}")
    return tasks


async def _try_rewards(config: "RunConfig", datasets: list["Prompts"], task: "Task") -> None:
    from forge.data.rewards.pool import Response, RewardPool

    texts = [str(task.row.target), "I don't know."] if task.row.target is not None else ["I don't know."]
    async with RewardPool(config.rewards, workers=1) as pool:
        for prompts in datasets:
            pool.check(prompts.rows.columns)
        scores = await pool.score(task.row, [Response(text) for text in texts]) if config.rewards else []
    for label, text, score in zip(("rewards", ""), texts, scores, strict=False):
        parts = ", ".join(f"{name} {value:g}" for name, value in score.parts.items())
        _show(label, f"{shorten(text, 40)} gets " + (score.error or f"{score.total:g} ({parts})"))
    if scores and all(score.error for score in scores):
        raise RewardError(f"The rewards fail on {task.row.source}: {scores[0].error}")

"""Score a finished run's model, or a config's, on the evaluation rows."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge.cli.signals import run_until_signalled
from forge.errors import ConfigError
from forge.observability.records import read_metrics
from forge.util.logging import get_logger
from forge.util.text import printable

if TYPE_CHECKING:
    from forge.recipes.config import RunConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "forge eval [RUN] [--config FILE] [--model MODEL] [--samples FILE] [key=value ...]"
    parser.add_argument("--config", metavar="FILE", help="by default RUN's, or else the quickstart's")
    parser.add_argument("--model", help="a Hub id or a folder; by default RUN's result, or else the config's")
    parser.add_argument("--samples", metavar="FILE", help="write each sample there, as a line of JSON")
    parser.add_argument("overrides", nargs="*", metavar="RUN, key=value", help="a run's folder; settings")


def run(args: argparse.Namespace) -> None:
    from forge.observability.progress import describe_evaluation

    config, model = _read_arguments(args)
    engine_args = config.policy.engine_args
    with tempfile.TemporaryDirectory() as scratch:
        engine_args.model = model
        if Path(model, "adapter_config.json").exists():  # an engine loads whole weights
            from forge.training.lora import merge_exported

            merge_exported(model, scratch, engine_args.trust_remote_code)
            engine_args.model = scratch
        metrics, lines = run_until_signalled(_evaluate(config))
    print(f"{printable(model)}: {describe_evaluation(metrics)}")
    if args.samples:
        try:
            Path(args.samples).write_text("".join(json.dumps(line, default=str) + "\n" for line in lines))
        except OSError as error:
            raise ConfigError(f"Can't write {args.samples}: {error.strerror}.") from None


def _read_arguments(args: argparse.Namespace) -> tuple["RunConfig", str]:
    """The config, and the model to score."""
    from forge.recipes.config import read_config

    words, model = args.overrides, args.model
    if words and ("=" not in words[0] or Path(words[0]).is_dir()):
        run = Path(words[0])
        if not args.config and not (run / "config.yaml").exists():
            raise ConfigError(f"{run} is not a run's folder: it has no config.yaml.")
        config = read_config(args.config or run / "config.yaml", words[1:])
        model = model or _result_of(run, config.steps)
    else:
        config = read_config(args.config, words)
    if not config.eval:
        raise ConfigError("The config has no rows to evaluate on. Add eval.path=FILE or eval.fraction=0.1.")
    return config, model or config.policy.engine_args.model


def _result_of(run: Path, steps: int) -> str:
    if not (run / "model").exists():
        raise ConfigError(f"The run in {run} hasn't finished, so it has no model yet. Resume it first.")
    if all(line["step"] < steps for line in read_metrics(run)):
        get_logger(__name__).warning(f"{run} was resumed and hasn't finished. Its model is from before that.")
    return str(run / "model")


async def _evaluate(config: "RunConfig") -> tuple[dict[str, Any], list[dict[str, Any]]]:
    from forge.data.rewards.pool import RewardPool
    from forge.recipes.evaluation import evaluate
    from forge.recipes.inputs import load_inputs
    from forge.recipes.job import open_job
    from forge.recipes.rollouts import Rollouts

    _, held_out = load_inputs(config)
    assert config.eval and held_out
    async with RewardPool(config.rewards) as rewards, open_job(config) as job:
        rewards.check(held_out.rows.columns)
        await job.start_policy()
        metrics, groups = await evaluate(Rollouts(config, held_out, job.policy, rewards), config.eval)
    return metrics, [line for group in groups for line in group.lines(0, "eval")]

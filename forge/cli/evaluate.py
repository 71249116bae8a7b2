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
    from forge.recipes.config import read_config

    path, model, overrides, folder = args.config, args.model, args.overrides, None
    if overrides and ("=" not in overrides[0] or Path(overrides[0]).is_dir()):
        folder, *overrides = overrides
        path, model = path or Path(folder, "config.yaml"), model or str(Path(folder, "model"))
        if not Path(path).exists():
            raise ConfigError(f"{folder} is not a run's folder: it has no config.yaml.")
        if not args.model and not Path(model).exists():
            raise ConfigError(
                f"The run in {folder} hasn't finished, so it has no model yet. Resume it first."
            )
    config = read_config(path, overrides)
    if folder and not args.model and all(line["step"] < config.steps for line in read_metrics(folder)):
        get_logger(__name__).warning(
            f"{folder} was resumed and hasn't finished. Its model is from before that."
        )
    if not config.eval:
        raise ConfigError("The config has no rows to evaluate on. Add eval.path=FILE or eval.fraction=0.1.")
    with tempfile.TemporaryDirectory() as scratch:
        config.policy.engine_args.model = _whole_model(model or config.policy.engine_args.model, scratch)
        metrics, lines = run_until_signalled(_evaluate(config))
    print(f"{model or config.model}: {describe_evaluation(metrics)}")
    if args.samples:
        try:
            Path(args.samples).write_text("".join(json.dumps(line, default=str) + "\n" for line in lines))
        except OSError as error:
            raise ConfigError(f"Can't write {args.samples}: {error.strerror}.") from None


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


def _whole_model(model: str, scratch: str) -> str:
    """An engine loads whole weights, so an exported adapter is merged into its base."""
    if not Path(model, "adapter_config.json").exists():
        return model
    from forge.models.loading import load_tokenizer
    from forge.util.extras import import_extra

    adapted = import_extra("peft", "lora").AutoPeftModelForCausalLM.from_pretrained(model, dtype="float32")
    adapted.merge_and_unload().save_pretrained(scratch)
    load_tokenizer(model).save_pretrained(scratch)
    return scratch

"""What a run tells of itself, in its files and on the terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forge.harness.plan import Plan
from forge.harness.recipe import StepRecord
from forge.observability.health import LearningWatch
from forge.observability.progress import Progress, duration
from forge.observability.records import RunRecords, is_evaluation, read_metrics
from forge.observability.summaries import mean, sample_lines, summarize
from forge.types import Group
from forge.util.logging import get_logger
from forge.util.text import printable

logger = get_logger(__name__)


class Journal:
    def __init__(self, plan: Plan, records: RunRecords, progress: Progress) -> None:
        config, self._metric = plan.config, plan.eval_metric
        self.evaluations = [line for line in read_metrics(config.output_dir) if is_evaluation(line)]
        """The evaluations' lines so far, those from before a resume too."""
        self._config, self._records, self._progress = config, records, progress
        self._has_rewards = any(source.has_rewards for source in config.sources)
        self._learning = LearningWatch()
        self._opened = time.monotonic()
        self._shadowed: set[str] = set()

    def step(self, metrics: dict[str, Any], record: StepRecord) -> None:
        """Record a step: the trainer's metrics, and how its batch was made."""
        metrics = metrics | self._describe(record.groups) | record.watch.take()
        for name in filter(None, dict.fromkeys(group.task.dataset for group in record.groups)):
            own = [group for group in record.groups if group.task.dataset == name]
            metrics |= {f"{name}/{k}": v for k, v in ({"prompts": len(own)} | self._describe(own)).items()}
        metrics |= {"prompts/too_long": 0} | {f"prompts/{why}": n for why, n in record.skipped.items()}
        for name in (record.logged.keys() & {*metrics, "time", "eval/count"}) - self._shadowed:
            self._shadowed.add(name)
            logger.warning(f"The recipe logs '{name}', as Forge does. The recipe's is 'recipe/{name}'.")
        metrics |= {f"recipe/{k}" if k in self._shadowed else k: v for k, v in record.logged.items()}
        self._write(metrics, record.groups, "train")
        self._progress.step(metrics)
        # A teacher, say, gives advantages even where the rewards are all equal.
        self._learning.observe(metrics | ({"share/all_equal": 0} if record.has_advantage else {}))

    def evaluation(self, metrics: dict[str, Any], groups: list[Group]) -> None:
        self._write(metrics, groups, "eval")
        self.evaluations.append(metrics)
        self._progress.evaluation(metrics, self._metric)

    def rewind(self, step: int) -> None:
        """Forget what came after `step`."""
        self._records.rewind(step)
        self.evaluations = [line for line in self.evaluations if line["step"] <= step]

    def summary(self, step: int, model_step: int | None) -> str:
        """The run's closing lines."""
        folder, metric, text = Path(self._config.output_dir), self._metric, f"Reached step {step}"
        text += f" in {duration(time.monotonic() - self._opened)}."
        scored = [line for line in self.evaluations if line.get(metric) is not None]
        if scored[1:]:
            first, last = (self._score(line, metric, (0, step)) for line in (scored[0], scored[-1]))
            text += f" Evaluation {metric.removeprefix('eval/')} went from {first} to {last}."
        which = "" if model_step == step else f" of step {model_step}, the best,"
        return printable(
            f"{text}\nThe model{which} is in {folder / 'model'}. "
            f"For curves and samples: forge report {folder}"
        )

    def _describe(self, groups: list[Group]) -> dict[str, float | None]:
        if not groups:
            return {}
        if not self._has_rewards:
            return summarize(groups)
        compared = [group for group in groups if group.samples]
        return {
            "reward/mean": mean(reward for group in groups for reward in group.rewards),
            **summarize(groups),
            "share/all_equal": mean(group.all_equal for group in compared if group.attempts[1:]),
        }

    def _write(self, metrics: dict[str, Any], groups: list[Group], split: str) -> None:
        self._records.samples(sample_lines(groups, metrics["step"], split))
        self._records.metrics(metrics)

    @staticmethod
    def _score(line: dict[str, Any], metric: str, expected_steps: tuple[int, int]) -> str:
        when = "" if line["step"] in expected_steps else f" at step {line['step']}"
        failed = f" ({line['eval/reward/failed']} failed)" if line.get("eval/reward/failed") else ""
        return f"{line[metric]:.3f}{when}{failed}"


@contextmanager
def open_journal(plan: Plan, resumed_step: int | None) -> Iterator[Journal]:
    config = plan.config
    with (
        RunRecords(config.output_dir, config.report_to, resumed_step) as records,
        Progress(config.steps, resumed_step or 0) as progress,
    ):
        yield Journal(plan, records, progress)

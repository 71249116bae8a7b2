"""Gather what the page says about each run, and fill in its template."""

import json
import os
import secrets
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forge.errors import ConfigError
from forge.observability.progress import duration
from forge.observability.records import METRICS, SAMPLES, read_metrics
from forge.observability.report import charts
from forge.observability.report.samples import select_samples
from forge.util.text import printable

_TITLES = {
    "reward/mean": "Training reward",
    "eval/reward": "Evaluation reward",
    "eval/loss": "Evaluation loss",
    "teacher_kl": "KL from the teacher",
    "accuracy": "Pairs ranked rightly",
    "length/mean": "Completion length, in tokens",
    "entropy": "Entropy",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "share/all_equal": "Groups with equal rewards",
    "share/truncated": "Completions cut off",
    "seconds/step": "Seconds per step",
}
_PHASES = {
    "seconds/wait": "waiting for samples",
    "seconds/train": "training",
    "seconds/push": "pushing weights",
    "seconds/checkpoint": "checkpoints",
    "seconds/evaluate": "waiting for evaluations",
}
_OVERLAPPING = {
    "seconds/generate": "generating",
    "seconds/environment": "environments",
    "seconds/reward": "rewards",
    "seconds/update": "updating weights",
}
_MAX_TEXT = 4000


class Run:
    def __init__(self, folder: Path, name: str) -> None:
        if not (folder / METRICS).is_file():
            raise ConfigError(
                f"{folder} is not a run's folder: it has no {METRICS}. Give the run's output_dir."
            )
        self.name = name
        self.series: dict[str, charts.Points] = {}
        for line in read_metrics(folder):
            for metric, value in line.items():
                if isinstance(value, int | float) and metric not in ("step", "time"):
                    self.series.setdefault(metric, []).append((line["step"], value))
        self.steps = max((points[-1][0] for points in self.series.values()), default=0)
        self.samples = select_samples(folder / SAMPLES)
        config = folder / "config.yaml"
        self.config = config.read_text("utf-8", "replace") if config.is_file() else None

    def values(self, metric: str) -> list[float]:
        return [value for _, value in self.series.get(metric, [])]

    def ends(self, metric: str, window: int) -> list[float]:
        """The mean of the first few values and that of the last few, if there are two or more."""
        values = self.values(metric)
        if window := min(window, len(values) // 2):
            return [statistics.fmean(values[:window]), statistics.fmean(values[-window:])]
        return values

    def phases(self) -> dict[str, float]:
        """Seconds in each part of the training loop. They add up to the steps' time."""
        spent = {label: sum(self.values(metric)) for metric, label in _PHASES.items()}
        return spent | {"other": max(sum(self.values("seconds/step")) - sum(spent.values()), 0)}

    def overlapping(self) -> dict[str, float]:
        return {
            label: sum(self.values(metric)) for metric, label in _OVERLAPPING.items() if metric in self.series
        }


def write_report(run_folders: Sequence[str | os.PathLike[str]], out_path: str | os.PathLike[str]) -> Path:
    """Write the page, and return its path. The runs may still be going on."""
    import jinja2

    folders = [Path(folder).expanduser() for folder in run_folders]
    if not folders:
        raise ConfigError("Name at least one run's folder.")
    names = [folder.resolve().name for folder in folders]
    runs = [
        Run(f, name if names.count(name) == 1 else str(f)) for f, name in zip(folders, names, strict=True)
    ]
    metrics = sorted({metric for run in runs for metric in run.series})
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"text": _as_text, "duration": _duration}
    html = environment.get_template("page.html").render(
        runs=runs,
        main_charts=[_chart(metric, runs) for metric in _TITLES if metric in metrics],
        other_charts=[_chart(metric, runs) for metric in metrics if metric not in _TITLES],
        frame=charts,
        nonce=secrets.token_hex(16),
    )
    path = Path(out_path).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(html, "utf-8", "backslashreplace")
    except OSError as error:
        raise ConfigError(f"Can't write the report to {path}: {error.strerror}.") from None
    return path


def _chart(metric: str, runs: list[Run]) -> charts.Chart:
    series = {index: run.series[metric] for index, run in enumerate(runs) if metric in run.series}
    return charts.lay_out(_TITLES.get(metric, metric), metric, series)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else duration(seconds)


def _as_text(value: Any, limit: int = _MAX_TEXT) -> str:
    """Anything from a sample, readable and of bounded length. The template escapes it."""
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        value = "\n".join(f"{message['role']}: {message.get('content')}" for message in value)
    elif isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False)
    text = "" if value is None else str(value)
    if len(text) > limit:  # the end of a response is where its answer is
        text = f"{text[: limit // 2]} […] {text[-limit // 2 :]}"
    return printable(text)

"""What the records say about groups of samples: their metrics, their lines, and how sure a mean is."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from forge.types import Group

_Z = statistics.NormalDist().inv_cdf(0.975)


def mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return sum(values) / len(values) if values else None


def summarize(groups: Sequence[Group]) -> dict[str, float | None]:
    """Lengths and counts over all samples. Each part of the reward is averaged over those that have it."""
    samples = [sample for group in groups for sample in group.attempts]
    answered = [sample for sample in samples if sample.messages]
    lengths = [len(sample.token_ids) for sample in answered]
    parts: dict[str, list[float]] = defaultdict(list)
    events: Counter[str] = Counter()
    for sample in samples:
        events.update(sample.counts)
        for name, value in sample.parts.items():
            parts[name].append(value)
    return {
        **{f"reward/{name}": mean(values) for name, values in parts.items()},
        "reward/failed": sum(sample.reward is None for sample in samples),
        "tokens/generated": sum(lengths),
        "length/mean": mean(lengths),
        "length/max": max(lengths, default=None),
        "share/truncated": mean(sample.truncated for sample in answered),
        **{f"environment/{name}": count for name, count in events.items()},
    }


def row_scores(groups: Sequence[Group], part: str | None = None) -> dict[tuple[str | None, int], float]:
    """Each row's mean reward, or mean of one part of it, by the row's dataset and index.

    A failure must never raise a score, so its sample counts as the lowest value seen, and at most as 0.
    A row to which the part doesn't apply is left out.
    """
    samples = [sample for group in groups for sample in group.attempts]
    values = {id(s): s.reward if part is None else s.parts.get(part) for s in samples}
    if not (known := [value for value in values.values() if value is not None]):
        return {}
    worst, scores = min(0.0, *known), {}
    for group in groups:
        counted = [values[id(s)] for s in group.attempts if s.error or values[id(s)] is not None]
        if counted:
            key = group.task.dataset, group.task.row.index
            scores[key] = statistics.fmean(worst if value is None else value for value in counted)
    return scores


def interval(values: Sequence[float], passes: bool = True) -> tuple[float, float] | None:
    """The 95% confidence interval of a mean: Student's, or Wilson's if 1 and 0 are `passes` and fails."""
    count = len(values)
    if count < 2:
        return None
    average = statistics.fmean(values)
    if passes and set(values) <= {0, 1}:
        centre, scale = average + _Z**2 / (2 * count), 1 + _Z**2 / count
        half = _Z * math.sqrt(average * (1 - average) / count + _Z**2 / (4 * count**2))
        return max(0.0, (centre - half) / scale), min(1.0, (centre + half) / scale)
    half = _student_quantile(count - 1) * statistics.stdev(values) / math.sqrt(count)
    return average - half, average + half


def sample_lines(groups: Iterable[Group], step: int, split: str) -> list[dict[str, Any]]:
    """The lines of `samples.jsonl`."""
    return [
        {"step": step, "split": split, "row": group.task.row.index}
        | ({"dataset": group.task.dataset} if group.task.dataset else {})
        | {"prompt": sample.prompt, "target": group.task.row.target}
        | {"response": sample.messages if sample.counts else sample.text}
        | {"reward": sample.reward, "parts": sample.parts, "error": sample.error}
        | {"stop_reason": sample.stop_reason, "tokens": len(sample.token_ids)}
        for group in groups
        for sample in group.attempts
    ]


def _student_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t: exact up to two degrees of freedom, then a series good to 1%."""
    if freedom <= 2:
        return math.tan(0.475 * math.pi) if freedom == 1 else 0.95 * math.sqrt(2 / (1 - 0.95**2))
    terms = [
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    ]
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))

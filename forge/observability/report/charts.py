"""Lay out line charts, which the page's template draws as SVG."""

import math
import statistics
from dataclasses import dataclass

Points = list[tuple[float, float]]

LEFT, RIGHT, TOP, BOTTOM = 52, 345, 10, 150
_MAX_POINTS = 300


@dataclass
class Chart:
    title: str
    metric: str
    lines: dict[int, list[tuple[float, float, str]]]
    """By colour: each point in the SVG's coordinates, with its tooltip."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    mark: float | None
    """The x of a step to point out."""


def lay_out(title: str, metric: str, series: dict[int, Points], marked_step: int | None = None) -> Chart:
    series = {colour: _thin(points) for colour, points in series.items()}
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    xs, ys = _ticks(0, max(*steps, 1), whole=True), _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / xs[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    lines = {
        colour: [(x(step), y(value), f"step {step}: {value:.4g}") for step, value in points]
        for colour, points in series.items()
    }
    x_ticks, y_ticks = [(x(t), f"{t:.0f}") for t in xs], [(y(t), f"{t:.4g}") for t in ys]
    mark = x(marked_step) if marked_step is not None and marked_step <= xs[-1] else None
    return Chart(title, metric, lines, x_ticks, y_ticks, mark)


def _thin(points: Points) -> Points:
    """Average neighbours, so that a long run's page stays small and its curves readable."""
    size = math.ceil(len(points) / _MAX_POINTS)
    chunks = (points[start : start + size] for start in range(0, len(points), size))
    return [(chunk[-1][0], statistics.fmean(value for _, value in chunk)) for chunk in chunks]


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """A few round numbers that cover the range."""
    if math.isclose(low, high, rel_tol=1e-3, abs_tol=1e-30):
        low, high = min(low, 0), max(high, 0) or (0 if low < -1e-30 else 1)
    rough = max((high - low) / 5, whole)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]

"""Where the time goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """`with watch("train"):` adds to the metric `seconds/train`. Overlapping time counts once."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._open: Counter[str] = Counter()
        self._since: dict[str, float] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self._since.setdefault(name, time.perf_counter())
        self._open[name] += 1
        try:
            yield
        finally:
            self._open[name] -= 1
            if not self._open[name]:
                self._seconds[name] += time.perf_counter() - self._since.pop(name)

    def take(self) -> dict[str, float]:
        """Return the metrics so far, and start again from zero."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"seconds/{name}": round(value, 4) for name, value in seconds.items()}

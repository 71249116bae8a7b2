"""The run's place in its training rows.

Each dataset's shuffled epochs, end to end, give every draw a position. A checkpoint keeps the positions that
have been trained on, so samples that were only generated are made again after a stop.
"""

import itertools
from typing import Any

import numpy as np

from forge.harness.recipe import StepRecord
from forge.harness.tasks import TaskSet
from forge.types import Task
from forge.util.logging import get_logger

logger = get_logger(__name__)


class Cursor:
    """Draws from the dataset that is furthest behind its share."""

    def __init__(self, datasets: list[TaskSet], seed: int, state: dict[str, Any] | None) -> None:
        saved = state.get("datasets", [state]) if state else []  # format 1 had one dataset
        is_weighted = any(dataset.source.weight for dataset in datasets)
        self._weights = [(d.source.weight or 1.0) if is_weighted else len(d.rows) for d in datasets]
        self._datasets = [_Epochs(dataset, seed, saved) for dataset in datasets]
        # A new mixture counts its shares from here, or a dataset that was added would have to catch up.
        is_same = state and state.get("weights") == self._weights and all(p.resumed for p in self._datasets)
        self._since: list[int] = state["since"] if state and is_same else [p.drawn for p in self._datasets]

    @property
    def state(self) -> dict[str, Any]:
        return {"datasets": [p.state for p in self._datasets], "weights": self._weights, "since": self._since}

    def take(self, count: int, record: StepRecord, refill: bool = True) -> list[Task]:
        """The next tasks. Without `refill`, a row that is skipped leaves them one short."""
        tasks: list[Task] = []
        drawn = 0
        while (len(tasks) if refill else drawn) < count:
            drawn += 1
            number = min(range(len(self._datasets)), key=self._next_turn)
            epochs = self._datasets[number]
            position, row = epochs.draw()
            record.positions.append((number, position))
            where = f"{epochs.dataset.source.name}/{position}" if self._datasets[1:] else position
            if task := epochs.dataset.task(row, where, record.skipped):
                tasks.append(task)
        return tasks

    def mark_trained(self, positions: list[tuple[int, int]]) -> None:
        for number, position in positions:
            self._datasets[number].mark_trained(position)

    def _next_turn(self, number: int) -> float:
        return (self._datasets[number].drawn - self._since[number] + 0.5) / self._weights[number]


class _Epochs:
    """One dataset's shuffled epochs, and the positions in them that are done."""

    def __init__(self, dataset: TaskSet, seed: int, saved: list[dict[str, Any]]) -> None:
        self.dataset, self._seed, name = dataset, seed, dataset.source.name
        self._identity = {"rows": dataset.rows.fingerprint, "seed": seed}
        same = [state for state in saved if all(state[key] == value for key, value in self._identity.items())]
        state = max(same, key=lambda state: state.get("name") == name, default=None)
        if saved and not state:
            which = f"dataset '{name}'" if name else "dataset"
            logger.warning(f"The {which} or the seed has changed, so its data starts from its beginning.")
        self.resumed = state is not None
        self._done_below: int = state["done_below"] if state else 0
        self._done: set[int] = set(state["done"] if state else ())  # steps overlap, so there can be gaps
        self.drawn = self._done_below + len(self._done)
        done = frozenset(self._done)
        self._fresh = (position for position in itertools.count(self._done_below) if position not in done)
        self._epoch, self._order = -1, np.arange(0)

    @property
    def state(self) -> dict[str, Any]:
        done = {"done_below": self._done_below, "done": sorted(self._done)}
        return {"name": self.dataset.source.name} | self._identity | done

    def draw(self) -> tuple[int, int]:
        """The next position, and the index of the row there."""
        self.drawn, position, rows = self.drawn + 1, next(self._fresh), len(self.dataset.rows)
        epoch, place = divmod(position, rows)
        if epoch != self._epoch:
            # Unlike numpy's newer generators, this one promises the same stream in every release.
            self._epoch, self._order = epoch, np.random.RandomState([self._seed, epoch]).permutation(rows)
        return position, int(self._order[place])

    def mark_trained(self, position: int) -> None:
        self._done.add(position)
        while self._done_below in self._done:
            self._done.remove(self._done_below)
            self._done_below += 1

"""What an algorithm is to the harness, and what the harness is to it."""

import numbers
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from forge.errors import TrainingError
from forge.harness.config import RunConfig
from forge.observability.stopwatch import Stopwatch
from forge.types import Episode, Group, Task
from forge.util.text import shorten

GRPO_KEYS = ("drop_equal_groups", "max_refills", "mask_truncated", "trainer.loss.advantage")


class Recipe:
    """An algorithm. Subclass it and write `batch`; the constructor gets `recipe_args`."""

    layout: ClassVar[Literal["prompt", "conversation", "pair"]] = "prompt"
    """What a row must hold. For the last two, `run.tokenize` works and evaluation measures `eval/loss`."""
    loss: ClassVar[str | None] = None
    """The loss to use when `trainer.loss.name` isn't set."""
    uses_policy: ClassVar[bool] = False
    """Start the generators with the run. Otherwise they start with the first `run.sample`."""
    grpo_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that it reads among `drop_equal_groups`, `max_refills`, `mask_truncated` and
    `trainer.loss.advantage`. The run warns when any of the others is set."""
    eval_metric: ClassVar[str] = "loss"
    """With no rewards, `eval.keep_best` and `eval.patience` look for the lowest value of this metric."""

    def configure(self, config: RunConfig) -> None:
        """Check the config before anything starts, and add any services that the recipe needs."""

    async def batch(self, run: "Run", tasks: list[Task]) -> list[Episode]:
        """Turn a step's tasks into the episodes to train on. The calls for neighbouring steps may overlap."""
        raise NotImplementedError


class Draw(NamedTuple):
    """A place in the training data."""

    dataset: int
    position: int
    uses_turn: bool
    """Whether it counts toward its dataset's share of a mixture."""


@dataclass
class StepRecord:
    """What the making of one batch leaves for the records and the next checkpoint."""

    step: int
    draws: list[Draw] = field(default_factory=list)
    """The places in the data that it used up."""
    groups: list[Group] = field(default_factory=list)
    """All that were sampled, whether or not they are trained on."""
    skipped: Counter[str] = field(default_factory=Counter)
    """Rows that were passed over, by the reason."""
    logged: dict[str, float | None] = field(default_factory=dict)
    has_advantage: bool = False
    """Whether any of its episodes has an advantage other than 0."""
    watch: Stopwatch = field(default_factory=Stopwatch)


SampleTasks = Callable[[list[Task], dict[str, Any], StepRecord], Awaitable[list[Group]]]
"""Gives a scored group for each task. The dict has changes to the run's sampling parameters."""


class Run:
    """A recipe's view of the run, for one step. The harness makes it."""

    config: RunConfig
    """The run's settings."""
    services: Mapping[str, Any]
    """Handles by name: your own services, `trainer`, and `policy` and `reference` if they have started."""
    step: int
    """The step that the batch is for, from 1. In an evaluation, the number of steps done."""
    is_evaluation: bool
    """Whether the tasks are held out. The episodes are then only measured, and must not be kept."""

    def __init__(
        self,
        config: RunConfig,
        services: Mapping[str, Any],
        record: StepRecord,
        take: Callable[[int, StepRecord], list[Task]],
        sample: SampleTasks,
        tokenize: Callable[[Task], list[Episode]],
        is_evaluation: bool = False,
    ) -> None:
        self.config, self.services, self.step = config, services, record.step
        self._record, self._take, self._sample, self._tokenize = record, take, sample, tokenize
        self.is_evaluation = is_evaluation
        self._times_sampled: Counter[int] = Counter()

    async def sample(self, tasks: Sequence[Task], **sampling_params: Any) -> list[Group]:
        """One scored group for each task, of `group_size` samples unless `n` says otherwise."""
        tasks = [self._with_fresh_seed(task) for task in tasks]
        groups = await self._sample(tasks, {"n": self.config.group_size} | sampling_params, self._record)
        self._record.groups += groups
        return groups

    def more_tasks(self, count: int) -> list[Task]:
        """The next tasks in the data, which then count as this step's."""
        return self._take(count, self._record)

    def tokenize(self, task: Task) -> list[Episode]:
        """The replies in a task's row as episodes in which only the assistant's tokens are trained.

        A pair gives two, the chosen and then the rejected. A conversation gives one, or several if the chat
        template rewrites earlier turns.
        """
        return self._tokenize(task)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add numbers to this step's line of `metrics.jsonl`."""
        for name, value in metrics.items():
            number = value.item() if getattr(value, "ndim", None) == 0 else value
            if not isinstance(name, str) or not isinstance(number, numbers.Real | None):
                raise TrainingError(f"run.log takes numbers by name, not {shorten({name: value})}.")
            self._record.logged[name] = number  # type: ignore[assignment]

    def _with_fresh_seed(self, task: Task) -> Task:
        """A task that is sampled again must not give the same samples again."""
        times = self._times_sampled[task.seed]
        self._times_sampled[task.seed] += 1
        return (
            replace(task, seed=random.Random(f"{task.seed}/again/{times}").getrandbits(62)) if times else task
        )

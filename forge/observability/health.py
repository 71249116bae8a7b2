"""Say so, in plain words, when a run's numbers show that it can't learn."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forge.errors import RewardError
from forge.types import Group
from forge.util.logging import get_logger
from forge.util.text import printable

logger = get_logger(__name__)

_HOPELESS_GROUPS = 5  # in a row, with every sample failing
_WINDOW_GROUPS = 50  # over which no more than half of the samples may fail
_MAX_WARNINGS = 5


class _Symptom(NamedTuple):
    metric: str
    is_bad: Callable[[float], bool]
    steps: int
    """For how many steps in a row."""
    advice: str


_SYMPTOMS = [
    _Symptom(
        "share/masked",
        lambda share: share == 1,
        1,
        "Nothing is being learnt: every completion is masked out of the loss. If they were cut off, raise "
        "policy.sampling_params.max_tokens or stop masking them; samples.jsonl has each one's stop_reason.",
    ),
    _Symptom(
        "share/all_equal",
        lambda share: share == 1,
        2,
        "Nothing is being learnt: all the samples of each prompt get the same reward, so none is preferred. "
        "The reward may be constant, or the prompts too hard or too easy; compare them in samples.jsonl.",
    ),
    _Symptom(
        "share/truncated",
        lambda share: share > 0.5,
        5,
        "Most completions ({:.0%}) are cut off before they end, so rewards judge unfinished answers. "
        "Raise policy.sampling_params.max_tokens, or ask for shorter answers.",
    ),
    _Symptom(
        "logprob_gap",
        lambda gap: gap > 0.5,
        3,
        "The generator and the trainer disagree by {:.2f} nats per token, so samples say little about "
        "the model being trained. Lower max_policy_age or the learning rate, and keep weight_sync on.",
    ),
]


class LearningWatch:
    """Give it each step's metrics. It warns once about each symptom that lasts."""

    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()
        self._reported: set[str] = set()

    def observe(self, metrics: Mapping[str, Any]) -> None:
        for metric, is_bad, steps, advice in _SYMPTOMS:
            value = metrics.get(metric)
            if value is None or metric in self._reported:
                continue
            self._streaks[metric] = self._streaks[metric] + 1 if is_bad(value) else 0
            if self._streaks[metric] >= steps:
                self._reported.add(metric)
                logger.warning(advice.format(value))


class FailureWatch:
    """Warns once of each way in which samples fail. If `fatal`, raises RewardError when failures persist."""

    def __init__(self, fatal: bool) -> None:
        self._fatal = fatal
        self._shares: deque[float] = deque(maxlen=_WINDOW_GROUPS)
        self._warned: set[str] = set()

    def observe(self, group: Group) -> None:
        failures = [printable(sample.error) for sample in group.attempts if sample.error]
        self._shares.append(len(failures) / len(group.attempts))
        if not failures:
            return
        source = printable(group.task.row.source)
        if self._fatal and (extent := self._extent()):
            raise RewardError(
                f"There is no reward for {extent}. The latest, on {source}: {failures[-1]}\n"
                "A reward, environment or agent should give any response a number: a low one if it is bad."
            )
        kind = ":".join(failures[0].split(":")[:2])  # the reward and the exception's class
        if kind not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(kind)
            logger.warning(f"A sample of {source} has no reward. {failures[0]}")

    def _extent(self) -> str | None:
        shares = list(self._shares)
        if sum(shares[-_HOPELESS_GROUPS:]) == _HOPELESS_GROUPS:
            return f"every sample of the last {_HOPELESS_GROUPS} prompts"
        if len(shares) == _WINDOW_GROUPS and sum(shares) > _WINDOW_GROUPS / 2:
            return f"most samples of the last {_WINDOW_GROUPS} prompts"
        return None

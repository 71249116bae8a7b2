"""Show why samples fail, and stop a run in which they keep failing."""

from collections import deque

from forge.errors import RewardError
from forge.types import Group
from forge.util.logging import get_logger
from forge.util.text import printable

logger = get_logger(__name__)

_HOPELESS_GROUPS = 5  # in a row, with every sample failing
_WINDOW_GROUPS = 50  # over which no more than half of the samples may fail
_MAX_WARNINGS = 5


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

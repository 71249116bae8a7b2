"""Tell a reward that fails now and then from one that is broken."""

from collections import deque

from forge.errors import RewardError
from forge.util.logging import get_logger
from forge.util.text import printable

logger = get_logger(__name__)

_HOPELESS_GROUPS = 5  # in a row, with every sample failing
_WINDOW_GROUPS = 50  # over which no more than half of the samples may fail
_MAX_WARNINGS = 5


class FailureWatch:
    """Warns once of each kind of failure, and raises RewardError when failures persist."""

    def __init__(self) -> None:
        self._shares: deque[float] = deque(maxlen=_WINDOW_GROUPS)
        self._warned: set[str] = set()

    def observe(self, source: str, errors: list[str | None]) -> None:
        """`errors` has an item for each sample of the row at `source`."""
        failures = [printable(error) for error in errors if error]
        self._shares.append(len(failures) / len(errors))
        if not failures:
            return
        if extent := self._extent():
            raise RewardError(
                f"Rewards failed for {extent}. The latest, on {source}: {failures[-1]}\n"
                "A reward should return a number for any response: a low one for a bad response."
            )
        kind = ":".join(failures[0].split(":")[:2])  # the reward and the exception's class
        if kind not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(kind)
            logger.warning(f"A sample of {source} has no reward and is left out. {failures[0]}")

    def _extent(self) -> str | None:
        shares = list(self._shares)
        if sum(shares[-_HOPELESS_GROUPS:]) == _HOPELESS_GROUPS:
            return f"every sample of the last {_HOPELESS_GROUPS} prompts"
        if len(shares) == _WINDOW_GROUPS and sum(shares) > _WINDOW_GROUPS / 2:
            return f"most samples of the last {_WINDOW_GROUPS} prompts"
        return None

"""What one reward made of one response."""

import math
import sysconfig
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from forge.util.text import shorten

RETURNED_NONE = "returned None"
TIMED_OUT = "timed out"

_LIBRARIES = (f"{Path(__file__).parents[2]}/", *map(sysconfig.get_path, ("stdlib", "purelib")))


class Outcome(NamedTuple):
    """A score with any extra metrics, or else an error."""

    score: float = 0.0
    extras: dict[str, float] = {}
    error: str | None = None
    raised: bool = False
    lost: bool = False
    """Its process hung or died."""

    @classmethod
    def of(cls, value: Any) -> "Outcome":
        """From whatever the reward returned or raised."""
        if isinstance(value, BaseException):
            return cls(error=describe(value), raised=True)
        if value is None:
            return cls(error=RETURNED_NONE)
        parts = dict(value) if isinstance(value, dict) else {"score": value}
        score = _finite(parts.pop("score" if "score" in parts else "reward", None))
        if score is None:
            expected = "a finite number or a dict with one as its 'score'"
            return cls(error=f"returned {shorten(value)}, not {expected}")
        extras = {str(key): _finite(extra) for key, extra in parts.items()}
        return cls(score, {key: extra for key, extra in extras.items() if extra is not None})


def describe(error: BaseException) -> str:
    """An exception, with the last line of the user's own code that it passed."""
    if isinstance(error, TimeoutError) and not str(error):
        return TIMED_OUT
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if not frame.filename.startswith(_LIBRARIES)]
    where = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:500]}{where}"


def _finite(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None

"""Turn whatever a reward returned or raised into a number or an error."""

import math
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forge.util.text import printable, shorten

RETURNED_NONE = "returned None"
READS_MESSAGES = "reads chat messages"  # what a probe finds of a TRL reward that was written for them

_LIBRARIES = (f"{Path(__file__).parents[2]}/", *map(sysconfig.get_path, ("stdlib", "purelib")))


class Outcome(NamedTuple):
    """What one reward made of one sample: a score with any extra metrics, or else an error."""

    score: float = 0.0
    extras: dict[str, float | None] = {}
    """None stands for a value that isn't a finite number."""
    error: str | None = None

    @classmethod
    def of(cls, value: Any) -> "Outcome":
        """Read the value that a reward returned."""
        if value is None:
            return cls(error=RETURNED_NONE)
        extras = dict(value) if isinstance(value, Mapping) else {"score": value}
        score = finite(extras.pop("score" if "score" in extras else "reward", None))
        if score is None:
            hint = ". If it makes a reward, give all its parameters under `args`" if callable(value) else ""
            expected = "a finite number or a dict with one as its 'score'"
            return cls(error=f"returned {shorten(value)}, not {expected}{hint}")
        return cls(score, {str(key): finite(extra) for key, extra in extras.items()})


def finite(value: Any) -> float | None:
    """The value as a finite number, or None. An array or tensor of one element counts; text doesn't."""
    try:
        value = value.item() if hasattr(value, "item") else value
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def describe(error: BaseException) -> str:
    """Name an exception, with the last line of the user's own code that it passed."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if not frame.filename.startswith(_LIBRARIES)]
    where = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return printable(f"{type(error).__name__}: {str(error)[:500]}".removesuffix(": ") + where)

"""A dataset's records: their limits, and how to find their columns however the names are spelled."""

import functools
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from forge.errors import DataError
from forge.util.text import shorten

Record = dict[str, Any]
Records = Iterator[tuple[int, Record]]
"""Each record with the line, or the row, that it came from."""

MAX_ROW_BYTES = 2**24
MAX_DEPTH = 100
TOO_DEEP = f"lists and objects are nested beyond the limit of {MAX_DEPTH} levels."

# In order of preference. A dot reaches into a nested record, as verl's layout needs.
PROMPT_FIELDS = (
    *("prompt", "messages", "question", "problem", "query"),
    *("instruction", "input", "conversations", "conversation", "text"),
)
ANSWER_FIELDS = (
    *("reward_model.ground_truth", "final_answer", "answer", "target", "ground_truth", "expected_answer"),
    *("correct_answer", "expected", "label", "solution", "output", "completion", "response"),
)
CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
REPLY_FIELDS = ("completion", "response", "output")
CHOSEN_FIELDS = ("chosen", "chosen_response", "preferred_output")
REJECTED_FIELDS = ("rejected", "rejected_response", "non_preferred_output")


@functools.lru_cache(maxsize=4096)
def normalize(name: str) -> str:
    """A name without its spelling: `Ground Truth`, `ground-truth` and `groundTruth` are the same column."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def lookup(record: Any, field: str) -> Any:
    """The value of a column, however its name is spelled; None without one."""
    if not isinstance(record, dict):
        return None
    if field in record:
        return record[field]
    wanted = normalize(field)
    for name, value in record.items():
        if normalize(name) == wanted:
            return value
    outer, dot, inner = field.partition(".")
    return lookup(lookup(record, outer), inner) if dot else None


def find_column(record: Record, fields: Iterable[str]) -> str | None:
    """The first of `fields` that the record has, as the record spells it."""
    for field in fields:
        matches = [name for name in record if normalize(name) == normalize(field)]
        if field in matches or len(matches) == 1:
            return field if field in matches else matches[0]
        if matches:
            raise DataError(f"the columns {shorten(matches)} could each be '{field}'. Rename one.")
        if "." in field and lookup(record, field) is not None:
            return field
    return None


def list_columns(record: Record) -> str:
    """The sentence that tells a user which columns there are."""
    return f"The columns are: {shorten(list(record), 400)[1:-1] or 'none'}."


def is_empty(value: Any) -> bool:
    """Whether a cell is blank, null or NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    """A cell as the model sees it. A list or an object is written as JSON."""
    is_nested = isinstance(value, list | dict)
    return json.dumps(value, ensure_ascii=False, default=str) if is_nested else str(value)


def check_depth(value: Any) -> None:
    """Refuse nesting that would overflow Python's stack in whatever handles the row later."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list | tuple)]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise DataError(TOO_DEEP)

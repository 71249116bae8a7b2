"""Find the prompt and the answer among a record's columns."""

import ast
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from forge.errors import DataError
from forge.types import Message
from forge.util.text import shorten

# In order of preference. A dot reaches into a nested record, as verl's layout needs.
PROMPT_FIELDS = (
    *("prompt", "messages", "question", "problem", "query"),
    *("instruction", "input", "conversations", "conversation", "text"),
)
ANSWER_FIELDS = (
    *("reward_model.ground_truth", "final_answer", "answer", "target", "ground_truth", "expected_answer"),
    *("correct_answer", "expected", "label", "solution", "output", "completion", "response"),
)

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")


def normalize(name: str) -> str:
    """`Ground Truth`, `ground-truth` and `groundTruth` are the same column."""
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


def header_score(names: Iterable[str], prompt_field: str | None, answer_field: str | None) -> int:
    """How much a table's row looks like its header."""
    found = set(map(normalize, names))
    prompts, answers = [prompt_field] if prompt_field else PROMPT_FIELDS, [answer_field or "", *ANSWER_FIELDS]
    has_prompt, has_answer = (not found.isdisjoint(map(normalize, group)) for group in (prompts, answers))
    return 1 + has_answer if has_prompt else 0


@dataclass(frozen=True)
class Fields:
    """Which columns hold what."""

    prompt: str
    answer: str | None
    context: str | None = None
    """Alpaca's `input`, which continues its `instruction`."""

    @classmethod
    def of(cls, record: dict[str, Any], prompt_field: str | None, answer_field: str | None) -> "Fields":
        found = f"The columns are: {shorten(list(record), 400)[1:-1] or 'none'}."
        prompt = _first_present(record, [prompt_field] if prompt_field else PROMPT_FIELDS)
        if prompt is None and prompt_field:
            raise DataError(f"prompt_field is '{prompt_field}', but there is no such column. {found}")
        if prompt is None:
            raise DataError(
                f"no column looks like the prompt. {found} Call one 'prompt', or set prompt_field."
            )
        choices = ANSWER_FIELDS if answer_field is None else [answer_field] if answer_field else []
        others = {name: record[name] for name in record if name != prompt or answer_field}
        answer = _first_present(others, choices)
        if answer is None and answer_field:
            raise DataError(f"answer_field is '{answer_field}', but there is no such column. {found}")
        is_alpaca = prompt_field is None and normalize(prompt) == "instruction"
        return cls(prompt, answer, _first_present(record, ["input"]) if is_alpaca else None)

    def read(self, record: dict[str, Any]) -> tuple[str | list[Message], Any]:
        """A record's prompt and target."""
        prompt = _as_prompt(lookup(record, self.prompt), self.prompt)
        if self.context and isinstance(prompt, str) and (context := lookup(record, self.context)):
            prompt = f"{prompt}\n\n{context}"
        target = None
        if isinstance(prompt, list):
            if prompt[-1]["role"] == "assistant":
                target = prompt[-1]["content"]
            while prompt and prompt[-1]["role"] == "assistant":
                prompt = prompt[:-1]
            if all(message["role"] == "system" for message in prompt):
                raise DataError(f"'{self.prompt}' has no message from the user.")
        if self.answer is None:
            return prompt, target
        if not _is_empty(answer := lookup(record, self.answer)):
            return prompt, answer
        if target is None:
            raise DataError(
                f"'{self.answer}' is empty or missing. Fill it in or remove the row; "
                "if your rewards need no answer, set answer_field to ''."
            )
        return prompt, target


def _first_present(record: dict[str, Any], fields: Iterable[str]) -> str | None:
    for field in fields:
        matches = [name for name in record if normalize(name) == normalize(field)]
        if field in matches or len(matches) == 1:
            return field if field in matches else matches[0]
        if matches:
            raise DataError(f"the columns {shorten(matches)} could each be '{field}'. Rename one.")
        if "." in field and lookup(record, field) is not None:
            return field
    return None


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _as_prompt(value: Any, field: str) -> str | list[Message]:
    if _is_empty(value) or value == []:
        raise DataError(f"'{field}' is empty or missing. Fill it in or remove the row.")
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        value = _parse_cell(value, field)
    if isinstance(value, list):
        return [_as_message(message, field) for message in value]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise DataError(f"'{field}' should be text or a list of chat messages, not {shorten(value)}.")
    return str(value)


def _parse_cell(text: str, field: str) -> Any:
    """Chat messages in a table's cell are JSON, or Python's repr when pandas wrote them."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    raise DataError(f"'{field}' looks like chat messages, but is not valid JSON: {shorten(text)}")


def _as_message(message: Any, field: str) -> Message:
    if isinstance(message, dict):
        if message.keys() >= {"from", "value"}:
            message = {"role": message["from"], "content": message["value"]}
        role, content = message.get("role"), message.get("content")
        if isinstance(content, list) and all(isinstance(lookup(part, "text"), str) for part in content):
            content = "".join(lookup(part, "text") for part in content)
        if type(content) in (int, float) or (content is None and message.get("tool_calls")):
            content = "" if content is None else str(content)
        if isinstance(role, str) and isinstance(content, str):
            role = role.strip().lower()
            # Parquet gives every message the keys of all the others, as nulls.
            rest = {key: value for key, value in message.items() if value is not None}
            return rest | {"role": _ROLES.get(role, role), "content": content}
    raise DataError(
        f"each message in '{field}' needs a role and text content, but one is {shorten(message)}."
    )

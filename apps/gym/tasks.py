"""Rows from any of reasoning-gym's generators."""

from collections.abc import Iterator
from typing import Any

import reasoning_gym


def rows(task: str, **settings: Any) -> Iterator[dict[str, str]]:
    """Yield each of a task's questions once. An easy task has few, and draws them again and again."""
    entries = reasoning_gym.create_dataset(task, seed=0, **settings)
    for question, answer in {entry["question"]: entry["answer"] for entry in entries}.items():
        yield {"question": question, "answer": answer}

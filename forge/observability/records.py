"""A run's `metrics.jsonl` and `samples.jsonl`: appended line by line, and rewound when steps are lost."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from forge.errors import CheckpointError
from forge.observability.sinks import SINKS, Sink
from forge.util.logging import get_logger

__all__ = ["read_metrics", "read_samples"]

logger = get_logger(__name__)

METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"
Line = dict[str, Any]


class RunRecords:
    """Use it with `with`. It keeps the lines up to `resume_step`; with None, it starts both files afresh."""

    def __init__(
        self, output_dir: str | os.PathLike[str], sinks: Sequence[str] = (), resume_step: int | None = None
    ) -> None:
        self._folder = Path(output_dir)
        self._sink_names, self._resume_step = sinks, resume_step
        self._sinks: dict[str, Sink] = {}

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            for name in dict.fromkeys(self._sink_names):
                self._sinks[name] = SINKS[name](self._folder, self._resume_step is not None)
            self.rewind(-1 if self._resume_step is None else self._resume_step)
        except BaseException:
            self._tell_sinks("close")
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._tell_sinks("close")
        self._sinks.clear()

    def metrics(self, values: Mapping[str, Any]) -> None:
        """Append one line, which must have a `step`."""
        line = _jsonable({"step": values["step"], "time": time.time(), **values})
        self._append(METRICS, [line])
        numbers = {
            key: v for key, v in line.items() if isinstance(v, int | float) and key not in ("step", "time")
        }
        self._tell_sinks("log", line["step"], numbers)

    def samples(self, samples: Sequence[Mapping[str, Any]]) -> None:
        self._append(SAMPLES, [_jsonable(sample) for sample in samples])

    def rewind(self, step: int) -> None:
        """Forget every line after `step`, and any that a crash left half written."""
        for name in (METRICS, SAMPLES):
            path, draft = self._folder / name, self._folder / f".{name}.tmp"
            try:
                with draft.open("w", encoding="utf-8") as file:
                    file.writelines(_encode(line) for line in read_lines(path) if line["step"] <= step)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            except OSError as error:
                draft.unlink(missing_ok=True)
                raise CheckpointError(f"Can't rewrite {path}: {error.strerror}.") from None
        self._tell_sinks("rewind", step)

    def _append(self, name: str, lines: list[Line]) -> None:
        try:
            with (self._folder / name).open("a", encoding="utf-8") as file:
                file.write("".join(map(_encode, lines)))
        except OSError as error:
            raise CheckpointError(f"Can't write {self._folder / name}: {error.strerror}.") from None

    def _tell_sinks(self, method: str, *args: Any) -> None:
        for name, sink in list(self._sinks.items()):
            try:
                getattr(sink, method)(*args)
            except Exception as error:  # a dashboard is not worth a run
                logger.warning(
                    f"Logging to {name} failed and is now off ({error}). {METRICS} has everything."
                )
                del self._sinks[name]


def read_metrics(folder: str | os.PathLike[str]) -> list[Line]:
    """The lines of a run's `metrics.jsonl`, by step. It is safe to read while the run goes on."""
    # An evaluation may end after later steps have.
    return sorted(read_lines(Path(folder, METRICS)), key=lambda line: line["step"])


def read_samples(folder: str | os.PathLike[str]) -> list[Line]:
    """The lines of a run's `samples.jsonl`."""
    return list(read_lines(Path(folder, SAMPLES)))


def is_evaluation(line: Mapping[str, Any]) -> bool:
    return "eval/count" in line


def read_lines(path: Path) -> Iterator[Line]:
    if not path.is_file():
        return
    with path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text, parse_constant=lambda _: None)
            except ValueError:  # torn by a crash, or still being written
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line


def _encode(line: Line) -> str:
    # ASCII only, so that `cat` shows a sample's control characters as text.
    return json.dumps(line, allow_nan=False).replace("\x7f", "\\u007f") + "\n"


def _jsonable(value: Any) -> Any:
    """Strict JSON has no NaN, and a dataset's cell may hold a date or bytes."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return _jsonable(value.tolist()) if hasattr(value, "tolist") else str(value)

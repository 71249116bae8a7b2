"""Checkpoints as they lie on disk. Reading their records needs no torch.

    step-00000010/
        .metadata, __0_0.distcp, ...    a torch distributed checkpoint
        checkpoint.json                 the record, written last

A checkpoint is written under `<name>.partial`, and gets its name only once all of it is on disk.
"""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forge.errors import CheckpointError
from forge.util.logging import get_logger

FORMAT = 1
_RECORD = "checkpoint.json"


@dataclass
class Checkpoint:
    path: Path
    step: int
    run: dict[str, Any]
    """What the caller saved with it, such as its place in the data."""


class DamagedCheckpointError(CheckpointError):
    """A file is missing or cut short."""


def partial_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.partial"


def commit(partial: Path, step: int, run: dict[str, Any], keep: int) -> None:
    """Name a checkpoint whose files are all flushed, and only then remove old ones."""
    sizes = {file.name: file.stat().st_size for file in sorted(partial.iterdir())}
    record = {"format": FORMAT, "step": step, "files": sizes, "run": run}
    (partial / _RECORD).write_text(json.dumps(record, indent=1) + "\n")
    flush(partial / _RECORD)
    final = partial.with_suffix("")
    shutil.rmtree(final, ignore_errors=True)
    partial.rename(final)
    flush(final.parent)
    earlier = [path for path in _newest_first(final.parent) if path.name < final.name]
    for stale in [p for p in earlier if p.suffix] + [p for p in earlier if not p.suffix][keep - 1 :]:
        shutil.rmtree(stale, ignore_errors=True)


def read(path: Path) -> Checkpoint:
    try:
        record = json.loads((path / _RECORD).read_text())
        if record["format"] > FORMAT:
            raise CheckpointError(f"{path} has format {record['format']}, from a newer Forge. Upgrade Forge.")
        for name, size in record["files"].items():
            if (path / name).stat().st_size != size:
                raise ValueError(f"{name} should have {size} bytes")
        return Checkpoint(path, record["step"], record["run"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(f"{path} is not a complete checkpoint ({error}).") from None


def latest(folder: Path) -> Checkpoint | None:
    for path in _newest_first(folder):
        try:
            if path.suffix:
                raise DamagedCheckpointError(f"{path} was only half written.")
            return read(path)
        except DamagedCheckpointError as error:
            get_logger(__name__).warning("%s Going back to the one before.", error)
    return None


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _newest_first(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+(\.partial)?", path.name)]
    return sorted(found, reverse=True)

"""Dashboards that get a copy of the metrics."""

import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import yaml

from forge.errors import ConfigError
from forge.util.extras import import_extra


class Sink(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...
    def rewind(self, step: int) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    """Writes event files under `tensorboard/`, without the import of torch that its own writer needs."""

    def __init__(self, folder: Path, resume: bool) -> None:
        writers = import_extra("tensorboard.summary.writer.event_file_writer", "tensorboard")
        self._event = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard").Event
        self._writer = writers.EventFileWriter(str(folder / "tensorboard"), flush_secs=5)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._write(step, summary={"value": [{"tag": tag, "simple_value": v} for tag, v in values.items()]})

    def rewind(self, step: int) -> None:
        """On a restart, readers drop what they have from that step on."""
        self._write(step + 1, session_log={"status": "START"})

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))


class WeightsAndBiases:
    """Set up by wandb's own environment variables, such as WANDB_PROJECT and WANDB_MODE."""

    def __init__(self, folder: Path, resume: bool) -> None:
        wandb = import_extra("wandb", "wandb")
        id_file, config_file = folder / "wandb" / "run-id", folder / "config.yaml"
        if not (resume and id_file.is_file()):
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "forge"),
                name=os.environ.get("WANDB_NAME", folder.resolve().name),
                id=id_file.read_text(),
                resume="allow" if resume else None,
                dir=folder,
                config=yaml.safe_load(config_file.read_bytes()) if config_file.is_file() else None,
                reinit="create_new",
                settings=wandb.Settings(console="off"),  # its capture of the terminal breaks the progress bar
            )
        except wandb.Error as error:
            raise ConfigError(
                f"wandb can't start ({error}). Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self._run.define_metric("*", step_metric="step")  # wandb's own step can't repeat or go back

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def rewind(self, step: int) -> None:
        """Its history can only grow, so steps that are run again appear twice."""

    def close(self) -> None:
        self._run.finish()


SINKS: dict[str, Callable[[Path, bool], Sink]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}

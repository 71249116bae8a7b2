"""A run's `output_dir`: who may write to it, and what it resumes from."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import xxhash
import yaml

from forge.errors import CheckpointError
from forge.models import checkpoint_folder
from forge.models.checkpoint_folder import Checkpoint
from forge.observability.records import read_metrics
from forge.recipes.config import RUN_MARKER, RunConfig
from forge.util.hub import resolve_model
from forge.util.logging import get_logger

logger = get_logger(__name__)

FORMAT = 1
_OWN_FILES = ("config.yaml", "metrics.jsonl", "samples.jsonl", "status.json", "model")
_ELSEWHERE = "Choose another output_dir, or delete this one."


class RunFolder:
    def __init__(self, config: RunConfig) -> None:
        self.path = Path(config.output_dir)
        self._config = config
        model = config.trainer.initial_model
        self.identity = {
            "model": model,
            "weights": _fingerprint(Path(resolve_model(model))),
            "lora": config.trainer.lora and config.trainer.lora.model_dump(exclude={"export"}),
            "lr": config.trainer.optimizer.lr,
        }
        """What each checkpoint records of the run that made it."""

    @contextlib.contextmanager
    def claim(self) -> Iterator[Checkpoint | None]:
        """Hold the folder, and give the checkpoint to go on from. A refusal changes nothing in it."""
        with contextlib.ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
                checkpoint = self.newest_checkpoint()
                self._check(checkpoint)
                self.write(RUN_MARKER, json.dumps({"format": FORMAT}) + "\n")
                self.write("config.yaml", _as_yaml(self._config))
            except filelock.Timeout:
                raise CheckpointError(
                    f"Another run is using {self.path}. Stop it, or choose another output_dir."
                ) from None
            except OSError as error:
                raise CheckpointError(f"Can't use {self.path} as output_dir: {error.strerror}.") from None
            yield checkpoint

    def newest_checkpoint(self) -> Checkpoint | None:
        return checkpoint_folder.latest(Path(self._config.trainer.checkpoint.folder))

    def write(self, name: str, text: str) -> None:
        """A reader sees the old file or the new one, never a part."""
        draft = self.path / f".{name}.tmp"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.path / name)

    def _check(self, checkpoint: Checkpoint | None) -> None:
        if (self.path / RUN_MARKER).exists():
            if _format_in(self.path / RUN_MARKER) > FORMAT:
                raise CheckpointError(f"{self.path} was written by a newer Forge. Upgrade Forge.")
        elif foreign := [name for name in _OWN_FILES if (self.path / name).exists()]:
            raise CheckpointError(
                f"The run would overwrite {self.path / foreign[0]}. Choose another output_dir."
            )
        if not self._config.resume and (checkpoint or read_metrics(self.path)):
            raise CheckpointError(f"{self.path} holds an earlier run, and resume is false. {_ELSEWHERE}")
        if not checkpoint:
            if (self.path / "model").exists():
                raise CheckpointError(f"{self.path} holds a finished run with no checkpoint. {_ELSEWHERE}")
            return
        before = checkpoint.run
        if before.get("weights") != self.identity["weights"]:
            other = before.get("model", "unknown")
            raise CheckpointError(f"{checkpoint.path} is from a run of another model, {other}. {_ELSEWHERE}")
        if before.get("lora") != self.identity["lora"]:
            raise CheckpointError(
                f"{checkpoint.path} needs trainer.lora to be {before.get('lora')}. {_ELSEWHERE}"
            )
        logger.info(f"Resuming from {checkpoint.path}.")
        schedule = self._config.trainer.lr_scheduler
        if schedule.name != "constant" and not schedule.total_steps:
            logger.info(
                f"The {schedule.name} schedule ends at step {self._config.steps}, whatever it did before."
            )
        if before["lr"] != self.identity["lr"]:
            logger.info(f"The learning rate changes from {before['lr']:g} to {self.identity['lr']:g}.")


def _format_in(marker: Path) -> int:
    try:
        return int(json.loads(marker.read_bytes())["format"])
    except (ValueError, KeyError, TypeError):  # a power cut can empty it, and checkpoints name their own
        return FORMAT


def _fingerprint(model: Path) -> str:
    """Tells models apart by pieces of their weights, so that a model may move or be named another way."""
    digest = xxhash.xxh3_64()
    for path in sorted(model.glob("model*.safetensors")):
        with path.open("rb") as file:
            for piece in range(32):
                file.seek(path.stat().st_size * piece // 32)
                digest.update(file.read(4096))
    return digest.hexdigest()


def _as_yaml(config: RunConfig) -> str:
    settings = config.model_dump(mode="json")
    # Writing out the built-in engine's defaults would impose them on vLLM.
    settings["policy"]["engine_args"] = config.policy.engine_args.model_dump(mode="json", exclude_unset=True)
    return yaml.safe_dump(_escaped(settings), sort_keys=False, allow_unicode=True)


def _escaped(value: Any) -> Any:
    """So that text with `${` reads back as itself."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value

"""Save and restore a training engine, on any number of ranks."""

import os
import shutil
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from forge.errors import CheckpointError
from forge.models import checkpoint_folder
from forge.models.loading import named_weights
from forge.training.engine import TrainingEngine
from forge.util.device import get_torch_device

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


class Checkpointer:
    """Writes in the background, straight from the live tensors.

    That needs no second copy of the state: the next forward and backward pass change none of it, and the
    next update waits until it has been read.
    """

    def __init__(self, engine: TrainingEngine) -> None:
        self._engine = engine
        # Collectives from another thread need a group of their own.
        self._group = dist.new_group(backend="gloo") if engine.sharding.ranks > 1 else None
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._written: Future[None] | None = None
        self._committed: Future[None] | None = None
        engine.before_update = self._wait_until_written

    def save(self, run: dict[str, Any]) -> None:
        self.wait()
        step = self._engine.step
        partial = checkpoint_folder.partial_path(Path(self._engine.config.checkpoint.folder), step)
        state = self._weights() | self._moments() | _random_states()
        self._written = self._thread.submit(self._write, state, partial)
        self._committed = self._thread.submit(self._commit, self._written, partial, step, run)

    def wait(self) -> None:
        """Until the last save is safe on disk. Raises if it failed."""
        committed, self._committed, self._written = self._committed, None, None
        if committed:
            committed.result()

    def load(self, path: Path, weights_only: bool = False) -> None:
        self.wait()
        checkpoint = checkpoint_folder.read(path)
        if any(file.stat().st_uid != os.getuid() for file in (path, path / ".metadata")):
            raise CheckpointError(
                f"{path} is another user's, and loading it could run code. Copy it if you trust it."
            )
        reader = dcp.FileSystemReader(path)
        stored = reader.read_metadata().state_dict_metadata
        state = self._weights()
        shapes = {
            name: getattr(entry, "size", None) for name, entry in stored.items() if name.startswith("model.")
        }
        for name in sorted(shapes.keys() | state.keys()):
            if name not in state or shapes.get(name) != state[name].shape:
                raise CheckpointError(f"{path} is from another model or LoRA set-up: '{name}' doesn't match.")
        if not weights_only:
            state |= self._moments() | {name: x for name, x in _random_states().items() if name in stored}
        dcp.load(state, storage_reader=reader, process_group=self._group, no_dist=not self._group)
        if not weights_only:
            self._engine.step = checkpoint.step
            torch.set_rng_state(state["random.cpu"])
            if "random.cuda" in state:
                get_torch_device().set_rng_state(state["random.cuda"])

    def _weights(self) -> dict[str, Tensor]:
        engine = self._engine
        weights = engine.adapters.weights() if engine.adapters else named_weights(engine.model)
        return {f"model.{name}": tensor for name, tensor in weights.items()}

    def _moments(self) -> dict[str, Tensor]:
        """AdamW makes its state at the first step, so a checkpoint from before that needs it made here."""
        moments: dict[str, Tensor] = {}
        for name, parameter in self._engine.trained.items():
            state = self._engine.optimizer.state[parameter]
            if not state:
                state["step"] = torch.zeros((), device=parameter.device)
                state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(parameter) for _ in range(2))
            moments |= {f"optimizer.{name}.{key}": tensor for key, tensor in state.items()}
        return moments

    def _wait_until_written(self) -> None:
        if self._written and self._written.exception():
            self.wait()

    def _write(self, state: dict[str, Tensor], partial: Path) -> None:
        if self._engine.device.type == "cuda":
            torch.cuda.set_device(self._engine.device)
        if self._engine.sharding.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        self._barrier()
        writer = dcp.FileSystemWriter(partial, sync_files=False)
        dcp.save(state, storage_writer=writer, process_group=self._group, no_dist=not self._group)

    def _commit(self, written: Future[None], partial: Path, step: int, run: dict[str, Any]) -> None:
        try:
            written.result()
            for file in partial.iterdir():
                checkpoint_folder.flush(file)
            self._barrier()
            if self._engine.sharding.rank == 0:
                checkpoint_folder.commit(partial, step, run, self._engine.config.checkpoint.keep)
        except (OSError, dcp.CheckpointException) as error:
            free = shutil.disk_usage(next(p for p in partial.resolve().parents if p.exists())).free
            shutil.rmtree(partial, ignore_errors=True)
            cause = error if isinstance(error, OSError) else next(iter(error.failures.values()))[0]
            raise CheckpointError(
                f"Can't write the checkpoint of step {step} in {partial.parent}, where {free >> 20} MB were "
                f"free ({cause}). Earlier ones are intact: free some space, and run again."
            ) from None

    def _barrier(self) -> None:
        if self._group:
            dist.barrier(self._group)


def _random_states() -> dict[str, Tensor]:
    on_gpu = {"random.cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return {"random.cpu": torch.get_rng_state(), **on_gpu}

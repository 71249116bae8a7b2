"""Write the trained model as a Hugging Face folder."""

import functools
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.distributed.tensor import DTensor

from forge.errors import CheckpointError
from forge.models.loading import load_tokenizer
from forge.training.engine import TrainingEngine


def export_model(engine: TrainingEngine, folder: Path) -> None:
    """Every rank calls this, and rank 0 writes. Weights stay fp32: bf16 would round small updates away."""

    @functools.cache  # tied weights must stay one tensor
    def whole(tensor: torch.Tensor) -> Any:
        gathered = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        kind = torch.float32 if gathered.is_floating_point() else gathered.dtype
        return gathered.detach().to("cpu", kind) if engine.sharding.rank == 0 else None

    model, config = engine.model, engine.config
    state = {name: whole(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    if engine.sharding.rank:
        return
    partial = folder.with_name(folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        if engine.adapters and config.lora and config.lora.export == "adapter":
            is_hub_id = not Path(config.initial_model).expanduser().is_dir()  # and so works on any machine
            base = config.initial_model.removeprefix("hf://") if is_hub_id else engine.folder
            engine.adapters.save(str(partial), state, base)
        else:
            model.save_pretrained(
                partial, state_dict=engine.adapters.merged(state) if engine.adapters else state
            )
            model.config.dtype = torch.float32  # it has noted the live model's, which LoRA keeps in bf16
            model.config.save_pretrained(partial)
        load_tokenizer(engine.folder, config.trust_remote_code).save_pretrained(partial)
        for path in Path(engine.folder).glob("*processor_config.json"):  # of models that also take images
            shutil.copyfile(path, partial / path.name)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise CheckpointError(f"Can't write the model to {folder}: {error}. Free some space.") from error
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)

"""Add LoRA's adapters to a model, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from forge.errors import ConfigError
from forge.models.families import tower_modules
from forge.models.loading import building
from forge.training.config import LoraConfig
from forge.util.extras import import_extra


class Adapters:
    def __init__(self, model: Any, config: LoraConfig) -> None:
        """Freeze `model` and add the adapters in place."""
        peft = import_extra("peft", "lora")
        towers = sorted(tower_modules(model))
        targets = config.target_modules
        if targets == "all-linear":  # in some families peft would add a mixture's experts
            linear = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)}
            targets = [name for name, module in linear.items() if module is not model.get_output_embeddings()]
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=config.r,
            lora_alpha=config.alpha,
            target_modules=targets,
            exclude_modules=towers or None,
        )
        try:
            # Another thread's loading would switch off or draw on their random start.
            with building, _seemingly_on_cpu(model):
                torch.manual_seed(torch.initial_seed())
                peft.get_peft_model(model, settings).eval()
        except ValueError as error:
            raise ConfigError(f"lora.target_modules: {error}") from None
        self._layers = {n: m for n, m in model.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer)}
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        if any(layer in ends for layer in self._layers.values()):
            raise ConfigError("lora.target_modules: the embeddings and the output head can't be adapted.")
        if not all(isinstance(layer, peft.tuners.lora.Linear) for layer in self._layers.values()):
            raise ConfigError(
                "lora.target_modules: only linear layers can be adapted, and not a mixture's experts. "
                "Name the attention layers, such as [q_proj, k_proj, v_proj, o_proj]."
            )
        self._scaling = config.alpha / config.r
        self._transposed = any(layer.fan_in_fan_out for layer in self._layers.values())  # GPT-2's layout

    @property
    def metadata(self) -> dict[str, Any]:
        """What a generator needs to merge the adapters."""
        return {"lora": {"scaling": self._scaling, "transposed": self._transposed}}

    def weights(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{half}": getattr(layer, half)["default"].weight.detach()
            for name, layer in self._layers.items()
            for half in ("lora_A", "lora_B")
        }


@contextmanager
def _seemingly_on_cpu(model: Any) -> Iterator[None]:
    """peft moves an adapter to its layer's device, and on the meta device it would lose its start."""
    pairs = [
        (p, torch.nn.Parameter(torch.empty(()).expand(p.shape))) for p in model.parameters() if p.is_meta
    ]
    for pair in pairs:
        torch.utils.swap_tensors(*pair)
    yield
    for parameter, original in pairs:
        torch.utils.swap_tensors(parameter, original.requires_grad_(parameter.requires_grad))

"""Add LoRA's adapters to a model, through peft."""

from typing import Any

import torch

from forge.errors import ConfigError
from forge.models.loading import building
from forge.training.config import LoraConfig
from forge.util.extras import import_extra


class Adapters:
    def __init__(self, model: Any, config: LoraConfig) -> None:
        """Freeze `model` and add the adapters in place."""
        peft = import_extra("peft", "lora")
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM", r=config.r, lora_alpha=config.alpha, target_modules=config.target_modules
        )
        try:
            with building:  # another thread's loading would switch off or draw on their random start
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

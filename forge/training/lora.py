"""LoRA through peft: adding adapters, and the forms in which they leave the trainer."""

from typing import Any

import torch

from forge.errors import ConfigError
from forge.models.loading import load_model, load_tokenizer
from forge.training.config import LoraConfig
from forge.util.extras import import_extra
from forge.util.hub import resolve_model


class Adapters:
    def __init__(self, model: Any, config: LoraConfig) -> None:
        """Freezes `model` and adds the adapters in place."""
        peft = import_extra("peft", "lora")
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM", r=config.r, lora_alpha=config.alpha, target_modules=config.target_modules
        )
        try:
            self._peft = peft.get_peft_model(model, settings).eval()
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
        """What a generator needs to merge them."""
        return {"lora": {"scaling": self._scaling, "transposed": self._transposed}}

    def weights(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{half}": getattr(layer, half)["default"].weight.detach()
            for name, layer in self._layers.items()
            for half in ("lora_A", "lora_B")
        }

    def save(self, folder: str, state: dict[str, torch.Tensor], base: str) -> None:
        """`state` is the adapted model's whole state dict, here and in `merged`."""
        self._peft.peft_config["default"].base_model_name_or_path = base
        prefixed = {f"base_model.model.{name}": tensor for name, tensor in state.items()}
        self._peft.save_pretrained(folder, state_dict=prefixed, save_embedding_layers=False)

    def merged(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        merged = {name.replace(".base_layer.", "."): tensor for name, tensor in state.items()}
        for name in self._layers:
            a, b = (merged.pop(f"{name}.lora_{half}.default.weight") for half in "AB")
            change = self._scaling * (b @ a)
            merged[f"{name}.weight"] = merged[f"{name}.weight"] + (change.T if self._transposed else change)
        return merged


def merge_exported(adapter: str, folder: str, trust_remote_code: bool) -> None:
    """Write an exported adapter and its base to `folder`, as one whole model."""
    peft = import_extra("peft", "lora")
    base = resolve_model(peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path)
    adapted = peft.PeftModel.from_pretrained(load_model(base, torch.float32, trust_remote_code), adapter)
    adapted.merge_and_unload().save_pretrained(folder)
    load_tokenizer(adapter, trust_remote_code).save_pretrained(folder)

"""LoRA's arithmetic, for the export, the generator and adapters' folders alike, and peft's settings."""

import math
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from forge.errors import ConfigError
from forge.models.files import ADAPTER_CONFIG, read_json

MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload, and name the result."

# Any other setting that is switched on makes a variant of LoRA, which `weight_update` would get wrong.
_PLAIN_SETTINGS = {
    *(
        "r",
        "lora_alpha",
        "rank_pattern",
        "alpha_pattern",
        "use_rslora",
        "fan_in_fan_out",
        "init_lora_weights",
    ),
    *(
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "modules_to_save",
        "bias",
    ),
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    "ensure_weight_tying",
}
# The other ways to start, such as PiSSA, change the base's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def weight_update(a: Tensor, b: Tensor, scaling: float, transposed: bool) -> Tensor:
    """What an adapter adds to a weight, in fp32. GPT-2's layers and embeddings store theirs `transposed`."""
    a, b = a.float(), b.float()
    return (a.T @ b.T if transposed else b @ a).mul_(scaling)


def fits(weight: tuple[int, ...], a: tuple[int, ...], b: tuple[int, ...], transposed: bool) -> bool:
    """Whether matrices of these shapes can update a weight of that shape."""
    is_a_product = len(a) == len(b) == 2 and a[0] == b[1]
    return is_a_product and tuple(weight) == ((a[1], b[0]) if transposed else (b[0], a[1]))


def read_settings(folder: Path) -> dict[str, Any]:
    """An adapter's peft settings. Raises unless it is plain LoRA."""
    settings = read_json(folder / ADAPTER_CONFIG)
    variants = [key for key, value in settings.items() if value and key not in _PLAIN_SETTINGS]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        variants.insert(0, "init_lora_weights")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        variants.insert(0, "task_type")
    if settings.get("peft_type") != "LORA":
        variants.insert(0, "peft_type")
    if variants:
        raise ConfigError(
            f"The adapter in {folder} has {variants[0]}={settings.get(variants[0])!r}, and Forge merges only "
            f"plain LoRA for causal language models. {MERGE_WITH_PEFT}"
        )
    return settings


def rank_and_scaling(settings: dict[str, Any], module: str) -> tuple[int, float]:
    def setting(default: str, patterns: str) -> Any:
        overrides = (settings.get(patterns) or {}).items()
        matching = (value for pattern, value in overrides if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(matching, settings[default])

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

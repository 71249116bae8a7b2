"""A LoRA version seen as whole weights, so that an engine loads it like any other and runs at full speed."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from forge.errors import WeightsError
from forge.models import lora
from forge.models.loading import load_model, named_weights


@dataclass
class MergedAdapter:
    snapshot: Any
    """Holds `<module>.lora_A` and `<module>.lora_B` for each adapted module."""
    folder: str
    trust_remote_code: bool

    def check(self, expected: dict[str, torch.Tensor]) -> None:
        for module in {name.rpartition(".")[0] for name in self.snapshot.specs}:
            a, b = (self.snapshot.specs[f"{module}.lora_{half}"].shape for half in "AB")
            weight, transposed = (
                expected.get(f"{module}.weight"),
                self.snapshot.metadata["lora"]["transposed"],
            )
            if weight is None or not lora.fits(weight.shape, a, b, transposed):
                raise WeightsError(
                    f"The adapter for {module} doesn't fit {self.folder}. "
                    "Give the trainer and the generator the same model."
                )

    def tensor(self, name: str) -> torch.Tensor:
        base = _base_weights(self.folder, self.trust_remote_code)[name]
        module = name.removesuffix(".weight")
        if f"{module}.lora_A" not in self.snapshot.specs:
            return base
        settings = self.snapshot.metadata["lora"]
        a, b = (self.snapshot.tensor(f"{module}.lora_{half}") for half in "AB")
        return lora.weight_update(a, b, settings["scaling"], settings["transposed"]).add_(base)


@functools.lru_cache(maxsize=1)
def _base_weights(folder: str, trust_remote_code: bool) -> dict[str, torch.Tensor]:
    """Merging always starts from these: taking an adapter back out of bf16 weights would drift."""
    return named_weights(load_model(folder, "auto", trust_remote_code))

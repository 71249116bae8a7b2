"""A LoRA version seen as merged weights, so that an engine loads it like any other and runs at full speed."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from forge.errors import WeightsError
from forge.models import lora
from forge.models.loading import named_weights
from forge.models.reader import WeightReader


@dataclass
class MergedAdapter:
    snapshot: Any
    """Holds `<module>.lora_A` and `<module>.lora_B` for each adapted module."""
    folder: str
    trust_remote_code: bool
    device: torch.device
    """Where the merging is done. It has no index, so that in any process it means that one's own."""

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

    def adapts(self, name: str) -> bool:
        return f"{name.removesuffix('.weight')}.lora_A" in self.snapshot.specs

    def update(self, name: str, shape: torch.Size) -> torch.Tensor:
        """What the adapter adds to a weight, in fp32."""
        if not self.adapts(name):
            return torch.zeros(shape, device=self.device)
        module, settings = name.removesuffix(".weight"), self.snapshot.metadata["lora"]
        a, b = (self.snapshot.tensor(f"{module}.lora_{half}").to(self.device) for half in "AB")
        return lora.weight_update(a, b, settings["scaling"], settings["transposed"])

    def tensor(self, name: str) -> torch.Tensor:
        weight = _base_model(self.folder, self.trust_remote_code)[1][name]
        return self._merged(name, [0] * weight.ndim, list(weight.shape))

    def slice(self, name: str, dim: int, start: int, stop: int) -> torch.Tensor:
        shape = list(_base_model(self.folder, self.trust_remote_code)[1][name].shape)
        corner = [0] * len(shape)
        corner[dim], shape[dim] = start, stop - start
        return self._merged(name, corner, shape)

    def _merged(self, name: str, corner: list[int], shape: list[int]) -> torch.Tensor:
        """A block of a weight. It starts from the files: taking an adapter back out of bf16 would drift."""
        reader, weights = _base_model(self.folder, self.trust_remote_code)
        box = tuple(slice(first, first + size) for first, size in zip(corner, shape, strict=True))
        block = torch.empty(shape, dtype=weights[name].dtype, device=self.device)
        if weights[name].is_meta:
            reader.read_into(block, name, tuple(corner))
        else:
            block.copy_(weights[name][box])
        return block.add_(self.update(name, weights[name].shape)[box]) if self.adapts(name) else block


@functools.lru_cache(maxsize=1)
def _base_model(folder: str, trust_remote_code: bool) -> tuple[WeightReader, dict[str, torch.Tensor]]:
    """A reader of the model's files, and the weights in fp32, of which those to be read are empty."""
    reader = WeightReader(folder, trust_remote_code, torch.float32)
    return reader, named_weights(reader.empty_model())

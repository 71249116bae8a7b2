"""One fetched version, ready to be copied into a model."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from forge.errors import WeightsError
from forge.weights.buckets import as_bytes, view
from forge.weights.manifest import Manifest
from forge.weights.region import Region


class Snapshot:
    """A version's tensors. Until its `fetch` ends it is valid, and can be pickled for this host."""

    def __init__(self, manifest: Manifest, region: Region) -> None:
        self.version = manifest.version
        self.specs = manifest.tensors
        self.metadata = manifest.metadata
        self._manifest = manifest
        self._region = region
        self._image: torch.Tensor | None = as_bytes(region.map())

    def tensor(self, name: str) -> torch.Tensor:
        """The whole tensor, on the CPU. It may be the stored bytes themselves, so don't write to it."""
        if self._image is None:
            raise WeightsError(f"The snapshot of version {self.version} was used after its fetch had ended.")
        if name not in self.specs:
            raise WeightsError(f"Version {self.version} has no tensor '{name}'.")
        spec = self.specs[name]
        pieces = [view(self._image, piece.offset, spec.dtype, piece.shape) for piece in spec.pieces]
        if len(pieces) == 1:
            return pieces[0]
        whole = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        for piece, values in zip(spec.pieces, pieces, strict=True):
            box = tuple(slice(at, at + size) for at, size in zip(piece.start, piece.shape, strict=True))
            whole[box] = values
        return whole

    def check(self, expected: Mapping[str, Any]) -> None:
        """Raise unless it has exactly these names, shapes and dtypes. Any float can stand for another."""
        problems = [f"'{name}' is missing" for name in expected if name not in self.specs]
        for name, spec in self.specs.items():
            if name not in expected:
                problems.append(f"'{name}' isn't in the model")
                continue
            shape, dtype = tuple(expected[name].shape), expected[name].dtype
            if spec.shape != shape:
                problems.append(f"'{name}' has shape {spec.shape}, not {shape}")
            elif spec.dtype != dtype and not (spec.dtype.is_floating_point and dtype.is_floating_point):
                problems.append(f"'{name}' is {spec.dtype}, not {dtype}")
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise WeightsError(
                f"Version {self.version} doesn't fit this model: {'; '.join(problems[:3])}{more}. "
                "The trainer and the generator must load the same model."
            )

    def close(self) -> None:
        self._image = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (zlib.compress(replace(self._manifest, buckets=[]).to_json()), self._region)


def _reopen(manifest: bytes, region: Region) -> Snapshot:
    return Snapshot(Manifest.from_json(zlib.decompress(manifest)), region)

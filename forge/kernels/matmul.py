"""Linear layers for sampling, on `matmul.c`."""

import functools
from typing import Any

import torch
from torch import Tensor

from forge.errors import ConfigError
from forge.kernels.build import call, is_plain, library

_INT8_BLOCK = 64


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do what torch's `linear` does, without a gradient."""
    outputs, width = weight.shape
    if (
        is_plain(x, weight)
        and outputs % 8 == width % 4 == 0
        and x.shape[-1] == width
        and 0 < x.numel() <= width * _max_rows(x.dtype)
        and weight.is_contiguous()
        and (kernels := _kernels(x.dtype, int8=False))
    ):
        return _multiply(kernels, x, weight, None, bias)
    return torch.nn.functional.linear(x, weight, bias)


class Int8Linear:
    """A linear layer in 8-bit integers, with a scale for each output and for each 64 values of its input."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._kernels: Any = is_plain(weight) and _kernels(weight.dtype, int8=True)
        if not self._kernels:
            raise ConfigError(
                "engine_args.quantization: int8 needs a CPU with AVX2, and a C compiler. Remove it."
            )
        self._weight, self._bias = weight, bias
        self._bytes = torch.empty_like(weight, dtype=torch.uint8)
        self._scales = torch.empty(len(weight), dtype=torch.float32)
        self.quantize()

    @staticmethod
    def fits(weight: Tensor) -> bool:
        """Whether the kernel takes a weight of this shape."""
        return len(weight) % 8 == weight.shape[1] % _INT8_BLOCK == 0

    def quantize(self) -> None:
        """Take up the weight's current values."""
        call(self._kernels.quantize, self._bytes, self._scales, self._weight, *self._weight.shape)

    def __call__(self, x: Tensor) -> Tensor:
        return _multiply(self._kernels, x, self._bytes, self._scales, self._bias)


def _multiply(kernels: Any, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    outputs, width = weight.shape
    rows = x.numel() // width
    out, scratch = x.new_empty(*x.shape[:-1], outputs), x.new_empty(rows + 7, width)
    call(kernels.linear, out, x.contiguous(), weight, scales, scratch, rows, outputs, width)
    return out if bias is None else out.add_(bias)


def _kernels(dtype: torch.dtype, int8: bool) -> Any:
    """None where there is no compiler, or the processor lacks the instructions."""
    kernels = library("matmul", dtype, INT8=int(int8))
    return kernels if hasattr(kernels, "linear") else None


@functools.cache
def _max_rows(dtype: torch.dtype) -> int:
    """Past this many rows, torch's matmul has repaid its repacking of the weights; sooner with AMX."""
    return 48 if dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16") else 384

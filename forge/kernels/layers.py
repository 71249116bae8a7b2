"""RMS norms and gated activations in one pass each way, on `layers.c`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from forge.kernels.build import call, is_plain, library

_CHUNK = 32  # rows that add to one partial gradient of a norm's weight


class Activation(NamedTuple):
    """x * sigmoid(linear * x + cubic * x^3)."""

    linear: float
    cubic: float

    def __call__(self, x: Tensor) -> Tensor:
        return x * (self.linear * x + self.cubic * x**3).sigmoid()


SILU = Activation(1.0, 0.0)
GELU_TANH = Activation(1.5957691216, 1.5957691216 * 0.044715)


def kernels_for(*tensors: Tensor) -> Any:
    """The kernels, or None unless they can take these tensors. The functions below need them."""
    x = tensors[0]
    return library("layers", x.dtype) if is_plain(*tensors) and x.numel() and x.shape[-1] % 16 == 0 else None


class RMSNorm(torch.autograd.Function):
    """x / sqrt(mean(x^2) + eps) * (weight + offset)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        x = x.contiguous()
        out = torch.empty_like(x)
        ctx.kernels, ctx.settings = kernels_for(x), (x.numel() // len(weight), len(weight), eps, offset)
        ctx.save_for_backward(x, weight)
        call(ctx.kernels.norm, out, x, weight, *ctx.settings)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, width, *_ = ctx.settings
        x_grad, parts = torch.empty_like(x), torch.zeros(rows // _CHUNK + 1, width, dtype=torch.float32)
        call(ctx.kernels.norm_backward, x_grad, parts, _CHUNK, grad.contiguous(), x, weight, *ctx.settings)
        return x_grad, parts.sum(0), None, None


class Gated(torch.autograd.Function):
    """activation(gate) * up."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        gate, up, width = gate.contiguous(), up.contiguous(), gate.shape[-1]
        out = torch.empty_like(gate)
        ctx.kernels, ctx.activation = kernels_for(gate), activation
        ctx.save_for_backward(gate, up)
        call(ctx.kernels.gated, out, gate, up, width, gate.numel() // width, width, *activation)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        call(ctx.kernels.gated_backward, *grads, grad.contiguous(), gate, up, gate.numel(), *ctx.activation)
        return *grads, None

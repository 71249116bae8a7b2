"""The output head and log-softmax as one operation that holds only a chunk of the logits at a time."""

from typing import Any

import torch
from torch import Tensor

_CHUNK_LOGITS = 1 << 23


def head_logprobs(
    hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """For each i, the log-probability of `targets[i]` after `hidden[rows[i]]`, and the entropy there.

    A row is computed once, however many targets it has.
    """
    unique, rows = rows.unique(return_inverse=True)
    return _HeadLogprobs.apply(hidden[unique], weight, rows, targets, temperature)


class _HeadLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        logprobs = torch.zeros_like(targets, dtype=torch.float32)
        entropy = torch.zeros_like(logprobs)
        for chunk, inside, local_rows in _chunks(hidden, weight, rows):
            distribution = _logits(hidden[chunk], weight, temperature).log_softmax(1)
            logprobs[inside] = distribution[local_rows, targets[inside]]
            entropy[inside] = -distribution.exp().mul_(distribution).sum(1)[local_rows]
        ctx.save_for_backward(hidden, weight, rows, targets)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, targets = ctx.saved_tensors
        grad = grad / ctx.temperature
        row_grad = grad.new_zeros(len(hidden)).index_add_(0, rows, grad)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for chunk, inside, local_rows in _chunks(hidden, weight, rows):
            # The derivative of a log-probability by the logits is one-hot minus softmax.
            logits_grad = _logits(hidden[chunk], weight, ctx.temperature).softmax(1)
            logits_grad.mul_(-row_grad[chunk, None])
            logits_grad.index_put_((local_rows, targets[inside]), grad[inside], accumulate=True)
            logits_grad = logits_grad.to(weight.dtype)
            hidden_grad[chunk] = logits_grad @ weight
            if weight_grad is not None:
                weight_grad.addmm_(logits_grad.T, hidden[chunk])
        return hidden_grad, weight_grad, None, None, None


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)


def _chunks(hidden: Tensor, weight: Tensor, rows: Tensor) -> list[tuple[slice, Tensor, Tensor]]:
    """Each is some rows, the targets that belong to them, and those targets' rows within the chunk."""
    size = max(128, _CHUNK_LOGITS // len(weight) // 32 * 32)
    chunks = []
    for start in range(0, len(hidden), size):
        inside = ((rows >= start) & (rows < start + size)).nonzero()[:, 0]
        chunks.append((slice(start, start + size), inside, rows[inside] - start))
    return chunks

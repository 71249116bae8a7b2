"""The output head and log-softmax as one operation that holds only a chunk of the logits at a time."""

from typing import Any

import torch
from torch import Tensor

_CHUNK_LOGITS = 1 << 23
_MIN_LOGIT = -1e9  # some models rule tokens out with -inf, which would make the entropy NaN


def head_logprobs(
    hidden: Tensor, weight: Tensor | None, rows: Tensor, targets: Tensor, temperatures: Tensor
) -> tuple[Tensor, Tensor]:
    """For each i, the log-probability of `targets[i]` after `hidden[rows[i]]`, and the entropy there.

    Both are at `temperatures[i]`. A row is computed once for each temperature, however many targets it has.
    Without a `weight`, `hidden` holds the logits themselves.
    """
    levels, level = temperatures.unique(return_inverse=True)
    unique, rows = (rows * len(levels) + level).unique(return_inverse=True)
    divisors = None if levels.tolist() == [1] else levels[unique % len(levels), None]
    return _HeadLogprobs.apply(hidden[unique // len(levels)], weight, rows, targets, divisors)


class _HeadLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        rows: Tensor,
        targets: Tensor,
        divisors: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        logprobs = torch.zeros_like(targets, dtype=torch.float32)
        entropy = logprobs.new_zeros(len(hidden))
        for chunk, inside, local_rows in _chunks(hidden, weight, rows):
            distribution = _logits(hidden, weight, divisors, chunk).log_softmax(1)
            logprobs[inside] = distribution[local_rows, targets[inside]]
            entropy[chunk] = -distribution.exp().mul_(distribution).sum(1)
        ctx.save_for_backward(hidden, weight, rows, targets, divisors, entropy)
        ctx.set_materialize_grads(False)  # so that a loss which ignores the entropy doesn't pay for it
        return logprobs, entropy[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, targets, divisors, entropy = ctx.saved_tensors
        scale = 1 if divisors is None else divisors[rows, 0]

        def by_row(values: Tensor) -> Tensor:
            return torch.zeros_like(entropy).index_add_(0, rows, values)[:, None]

        grad = (entropy.new_zeros(len(rows)) if grad is None else grad) / scale
        row_grad = by_row(grad)
        row_entropy_grad = None if entropy_grad is None else by_row(entropy_grad / scale)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for chunk, inside, local_rows in _chunks(hidden, weight, rows):
            # By the logits, a log-probability's derivative is one-hot - p, and the entropy's -p (log p + H).
            logits, factor = _logits(hidden, weight, divisors, chunk), row_grad[chunk]
            if row_entropy_grad is not None:
                factor = factor + row_entropy_grad[chunk] * logits.log_softmax(1).add_(entropy[chunk, None])
            logits_grad = logits.softmax(1).mul_(-factor)
            del logits  # lets the next chunk reuse its memory
            logits_grad.index_put_((local_rows, targets[inside]), grad[inside], accumulate=True)
            logits_grad = logits_grad.to(hidden.dtype)
            hidden_grad[chunk] = logits_grad if weight is None else logits_grad @ weight
            if weight_grad is not None:
                weight_grad.addmm_(logits_grad.T, hidden[chunk])
        return hidden_grad, weight_grad, None, None, None


def _logits(hidden: Tensor, weight: Tensor | None, divisors: Tensor | None, chunk: slice) -> Tensor:
    logits = (hidden[chunk].clamp(min=_MIN_LOGIT) if weight is None else hidden[chunk] @ weight.T).float()
    return logits if divisors is None else logits.div_(divisors[chunk])


def _chunks(hidden: Tensor, weight: Tensor | None, rows: Tensor) -> list[tuple[slice, Tensor, Tensor]]:
    """Split the rows. Each chunk comes with the targets that belong to it, and their rows within it."""
    vocabulary = hidden.shape[1] if weight is None else len(weight)
    size = max(128, _CHUNK_LOGITS // vocabulary // 32 * 32)
    chunks = []
    for start in range(0, len(hidden), size):
        inside = ((rows >= start) & (rows < start + size)).nonzero()[:, 0]
        chunks.append((slice(start, start + size), inside, rows[inside] - start))
    return chunks

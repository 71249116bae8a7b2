"""Attention from each query to a list of slots, on `attention.c`."""

import math
from typing import Any

import torch
from torch import Tensor

from forge.kernels.build import call, library

_MAX_PARTS = 8  # each holds a gradient of all keys and values


class SlotAttention:
    """Row i of the queries sees the slots `table[i, : lengths[i]]` of a [slot, 2, head, channel] cache.

    All tensors are contiguous. A row of queries may have further columns after its heads.
    """

    def __init__(self, kernels: Any, heads: int, channels: int) -> None:
        self.kernels, self._shape = kernels, (heads, channels)

    @classmethod
    def compiled(cls, heads: int, kv_heads: int, channels: int, dtype: torch.dtype) -> "SlotAttention | None":
        """The kernels for this shape, if they can be had."""
        if channels % 32:
            return None
        kernels = library("attention", dtype, HEADS=heads, KV_HEADS=kv_heads, CHANNELS=channels)
        return cls(kernels, heads, channels) if kernels else None

    def forward(
        self,
        query: Tensor,
        cache: Tensor,
        table: Tensor,
        lengths: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
        lse: Tensor | None = None,
    ) -> Tensor:
        """Return [row, head, channel], and put each head's log-sum-exp into `lse`."""
        out = query.new_empty(len(query), *self._shape)
        inputs = query, query[0].numel(), cache, table, lengths, *table.shape
        scoring = None if sinks is None else sinks.float(), float(scale), float(softcap or 0)
        call(self.kernels.attend, out, lse, *inputs, *scoring)
        return out

    def backward(
        self,
        grad: Tensor,
        out: Tensor,
        lse: Tensor,
        query: Tensor,
        cache: Tensor,
        table: Tensor,
        lengths: Tensor,
        scale: float,
        softcap: float | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of the queries and of a cache that has one slot for each."""
        threads = torch.get_num_threads()
        parts = min(threads // math.gcd(threads, cache.shape[2]), _MAX_PARTS)
        query_grad = torch.empty_like(query)
        cache_grads = torch.zeros(parts, *cache.shape, dtype=torch.float32)
        inputs = grad, out, lse, query, cache, table, lengths, *table.shape, float(scale), float(softcap or 0)
        call(self.kernels.attend_backward, query_grad, cache_grads, parts, *inputs)
        return query_grad, cache_grads.sum(0)

"""Keys and values, one slot per token. A sequence is a list of slots, so sharing a prefix copies nothing."""

import numpy as np
import torch


class KVCache:
    """A pool of slots. None is freed by hand: when they run short, those out of use are collected."""

    def __init__(self, layers: int, heads: int, channels: int, like: torch.Tensor) -> None:
        self.layers = [like.new_zeros(0, 2, heads, channels) for _ in range(layers)]
        self.bytes_per_token = layers * 2 * heads * channels * like.element_size()
        self._free = np.arange(0)

    @property
    def capacity(self) -> int:
        return len(self.layers[0])

    def allocate(self, count: int, live: list[np.ndarray]) -> np.ndarray:
        """Return `count` slots that no sequence in `live` uses, growing the pool if need be."""
        if len(self._free) < count:
            used = np.concatenate([np.arange(0), *live])
            capacity = self.capacity
            needed = len(np.unique(used)) + count
            if needed > 0.9 * capacity:  # nearly full, it would be collected at every step
                capacity = max(1024, needed * 3 // 2)
                for i, layer in enumerate(self.layers):
                    self.layers[i] = layer.new_empty(capacity, *layer.shape[1:])
                    self.layers[i][: len(layer)] = layer
            self._free = np.setdiff1d(np.arange(capacity), used)
        slots, self._free = self._free[:count], self._free[count:]
        return slots

    def clear(self) -> None:
        self.layers = [layer[:0].clone() for layer in self.layers]
        self._free = np.arange(0)

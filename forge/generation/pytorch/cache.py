"""Keys and values, one slot per token. A sequence is a list of slots, so sharing a prefix copies nothing."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from forge.models.tree import PrefixTree
from forge.util.cores import release_free_memory


class KVCache:
    """A pool of slots. None is freed by hand: when they run short, those out of use are collected."""

    def __init__(self, shapes: list[tuple[int, int]], like: torch.Tensor, max_bytes: int) -> None:
        """`shapes` has each layer's key-value heads and their channels."""
        self.layers = [like.new_zeros(0, 2, *shape) for shape in shapes]
        self.bytes_per_token = sum(2 * heads * channels for heads, channels in shapes) * like.element_size()
        self._max_slots = max_bytes // self.bytes_per_token
        self._free = np.arange(0)

    @property
    def capacity(self) -> int:
        return len(self.layers[0])

    def allocate(self, count: int, live: list[np.ndarray]) -> np.ndarray:
        """Return `count` slots that no sequence in `live` uses, growing the pool if need be."""
        if len(self._free) < count:
            used = np.zeros(self.capacity, dtype=bool)
            for sequence in live:
                used[sequence] = True
            needed = int(used.sum()) + count
            if needed > 0.9 * self.capacity:  # nearly full, it would be collected at every step
                roomy = max(1024, needed * 3 // 2)
                self._grow(min(roomy, self._max_slots) if needed <= self._max_slots else roomy)
            self._free = np.append(np.flatnonzero(~used), np.arange(len(used), self.capacity))
        slots, self._free = self._free[:count], self._free[count:]
        return slots

    def clear(self) -> None:
        self.layers = [layer[:0].clone() for layer in self.layers]
        self._free = np.arange(0)

    def _grow(self, capacity: int) -> None:
        for i, layer in enumerate(self.layers):
            if len(layer) < capacity:
                self.layers[i] = layer.new_empty(capacity, *layer.shape[1:])
                self.layers[i][: len(layer)] = layer


class SlotRunner(ABC):
    """A runner whose contexts are arrays of cache slots. A subclass supplies the forward pass."""

    _cache: KVCache
    _device: torch.device

    @abstractmethod
    def _prefill(self, tree: PrefixTree, slots: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        """Fill each node's slot, and return the logits of the nodes in `last`."""

    @abstractmethod
    def _decode(self, tokens: list[int], contexts: list[np.ndarray], slots: torch.Tensor) -> torch.Tensor:
        """Fill each token's slot, which is the last of its context, and return the logits."""

    def prefill(self, prompts: list[list[int]], live: list[np.ndarray]) -> tuple[torch.Tensor, list[Any]]:
        tree = PrefixTree(prompts)
        slots = self._cache.allocate(len(tree.tokens), live)
        logits = self._prefill(tree, self._tensor(slots), self._tensor([path[-1] for path in tree.paths]))
        return logits, [slots[path] for path in tree.paths]

    def decode(
        self, contexts: list[np.ndarray], tokens: list[int], live: list[np.ndarray]
    ) -> tuple[torch.Tensor, list[Any]]:
        slots = self._cache.allocate(len(tokens), contexts + live)
        extended = [np.concatenate(pair) for pair in zip(contexts, slots[:, None], strict=True)]
        return self._decode(tokens, extended, self._tensor(slots)), extended

    def cache_bytes(self, prompt_tokens: int, new_tokens: int, branches: int) -> int:
        return (prompt_tokens + branches * new_tokens) * self._cache.bytes_per_token

    def release_cache(self) -> None:
        if self._cache.capacity:
            self._cache.clear()
            release_free_memory()

    def _table(self, contexts: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
        """The contexts as the rows of a table, and their lengths."""
        lengths = [len(context) for context in contexts]
        table = np.empty((len(contexts), max(lengths)), dtype=np.int64)
        for row, context, length in zip(table, contexts, lengths, strict=True):
            # Padding repeats a row's own slot: another's could hold NaN, which no mask hides.
            row[:length], row[length:] = context, context[-1]
        return self._tensor(table), self._tensor(lengths)

    def _tensor(self, integers: Any) -> torch.Tensor:
        return torch.as_tensor(integers, dtype=torch.int64).to(self._device, non_blocking=True)

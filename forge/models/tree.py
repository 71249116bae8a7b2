"""A batch as a prefix tree: tokens that sequences share are computed once.

    a b c d        node   0 1 2 3 4 5
    a b e    -->   token  a b c d e f
    a f            end    6 5 4 4 5 6

Nodes are numbered depth first, so node j is an ancestor of exactly the nodes j < i < end[j].
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the prefix that two sequences share."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class PrefixTree:
    """Some sequences as a tree. `paths[i]` holds the nodes that spell sequence i; padding is on no path."""

    def __init__(self, sequences: Sequence[list[int]], pad_to: int = 1) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        self.paths = [np.arange(0)] * len(sequences)
        self.ends = np.arange(1, sum(map(len, sequences)) + pad_to + 1)
        previous: list[int] = []
        path = np.arange(0)
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            path = np.append(path[:shared], len(tokens) + np.arange(len(sequence) - shared))
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            self.paths[index], self.ends[path], previous = path, len(tokens), sequence
        padding = [0] * (-len(tokens) % pad_to)
        self.tokens, self.positions = tokens + padding, positions + padding
        self.ends = self.ends[: len(self.tokens)]


class TreeAttention:
    """Attention in which each node sees itself and its ancestors. It is built per batch, called per layer."""

    def __init__(self, tree: PrefixTree, group: int, dtype: torch.dtype, device: torch.device) -> None:
        """`group` is the number of query heads per key-value head."""
        self.group = group
        # Queries go in blocks. Small ones skip more masked keys, but each copies the keys of its ancestors.
        self.block = 64 * (1 + max(tree.positions) // 256)
        self.masks = []
        ends = torch.from_numpy(tree.ends)
        visible = []
        for queries in torch.arange(len(ends)).split(self.block):
            # Any ancestor before the block is an ancestor of the block's first node.
            start = int(queries[0])
            keys = torch.cat([(ends[:start] > start).nonzero()[:, 0], queries])
            rows = queries.repeat_interleave(group)[:, None]
            masked = ((rows < keys) | (rows >= ends[keys])).to(device)
            self.masks.append(torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf))
            visible.append(keys)
        self.keys = torch.cat(visible).to(device)
        self.key_counts = [len(keys) for keys in visible]

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Attend. The arguments and the result are all [node, head, channel]."""
        _, heads, channels = key.shape
        # Query heads that share a key head become extra rows, which every fused kernel accepts.
        rows = query.unflatten(1, (heads, self.group)).transpose(0, 1).reshape(1, heads, -1, channels)
        keys, values = (
            x.index_select(0, self.keys).transpose(0, 1)[None].split(self.key_counts, dim=2)
            for x in (key, value)
        )
        blocks = zip(rows.split(self.block * self.group, dim=2), keys, values, self.masks, strict=True)
        output = torch.cat([scaled_dot_product_attention(*block) for block in blocks], dim=2)
        return output[0].unflatten(1, (-1, self.group)).transpose(0, 1).reshape(query.shape)

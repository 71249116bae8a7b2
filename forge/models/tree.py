"""A batch as a prefix tree: tokens that sequences share are computed once.

    a b c d        node   0 1 2 3 4 5
    a b e    -->   token  a b c d e f
    a f            end    6 5 4 4 5 6

Nodes are numbered depth first, so node j is an ancestor of exactly the nodes j < i < end[j].
"""

from collections.abc import Sequence

import numpy as np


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

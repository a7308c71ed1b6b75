"""The token forest: sequences stored as a prefix tree, so that each distinct prefix is computed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Nodes = NDArray[np.int64]
ROOT: Nodes = np.empty(0, np.int64)


@dataclass(frozen=True)
class Branch:
    """A path from a root. The nodes from `start` on are new; a node's position is its index in the path."""

    path: Nodes
    start: int

    def __len__(self) -> int:
        return len(self.path) - self.start

    def pieces(self, size: int) -> Iterator[Branch]:
        """The same new nodes, at most `size` to a branch."""
        for start in range(self.start, len(self.path), size):
            yield Branch(self.path[: start + size], start)


class Forest:
    """Nodes are numbered in the order that they are added, so a node always follows its ancestors."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def grow(self, tokens: Iterable[int], stem: Nodes = ROOT) -> Branch:
        """Follow `tokens` from the end of `stem`, adding the nodes that are missing."""
        before = len(self.tokens)
        node = int(stem[-1]) if len(stem) else -1
        nodes = []
        for token in tokens:
            node = self._children.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
            nodes.append(node)
        path = np.concatenate([stem, np.array(nodes, np.int64)])
        return Branch(path, len(path) - (len(self.tokens) - before))

    def guess(self, stem: Nodes) -> Branch:
        """Add a node whose token is not known yet. Nothing shares it until it is `settled`."""
        self.tokens.append(-1)
        return Branch(np.append(stem, len(self.tokens) - 1), len(stem))

    def settle(self, path: Nodes, token: int) -> None:
        """Give the last node of the path its token."""
        self.tokens[path[-1]] = token
        self._children.setdefault((int(path[-2]), token), int(path[-1]))

    def known(self, tokens: Iterable[int]) -> list[int]:
        """The nodes of the longest start of `tokens` that is there."""
        nodes = [-1]
        for token in tokens:
            if (node := self._children.get((nodes[-1], token))) is None:
                break
            nodes.append(node)
        return nodes[1:]

    def missing(self, sequences: Iterable[Sequence[int]]) -> int:
        """How many nodes these sequences would add."""
        count, previous = 0, ROOT
        for tokens in sorted(map(tuple, sequences)):
            current = np.array(tokens, np.int64)
            count += len(tokens) - max(len(self.known(tokens)), shared_length(previous, current))
            previous = current
        return count

    def pruned(self, sequences: Iterable[Sequence[int]]) -> tuple[Forest, list[int]]:
        """A forest of what this one has of the sequences, and the number that each of its nodes has here."""
        forest, origins = Forest(), []
        for tokens in sequences:
            nodes = self.known(tokens)
            origins += nodes[forest.grow(tokens[: len(nodes)]).start :]
        return forest, origins


def shared_length(first: Nodes, second: Nodes) -> int:
    """The length of the common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def split(sequences: Sequence[Sequence[int]], budget: int, reserve: int = 0, share: bool = True) -> list[list[int]]:
    """Part the sequences, by index, into forests of at most `budget` nodes, with `reserve` spare for each sequence.

    Sorting puts the sequences that share most side by side. One that passes the budget alone gets its own forest.
    """
    parts: list[list[int]] = []
    size, previous = 0, ROOT
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        current = np.array(sequences[index], np.int64)
        size += len(current) + reserve - (shared_length(previous, current) if share else 0)
        if not parts or size > budget:
            parts.append([])
            size = len(current) + reserve
        parts[-1].append(index)
        previous = current
    return parts

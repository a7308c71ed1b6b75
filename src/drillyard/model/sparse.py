"""Attention for decoding on a CPU, as a sparse product of just the queries and keys that see each other.

With a node or two for each branch, a dense block is mostly mask, and copying its keys and values costs more than using
them. Here they are read where they lie in the cache.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from drillyard.model.forest import Branch, Nodes

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class Pairs:
    """A row is one head of one new node. `key` is the tensor [nodes, key heads, width] of any layer."""

    def __init__(self, branches: Sequence[Branch], window: int | None, heads: int, key: Tensor) -> None:
        paths = [piece.path[-(window or 0) :] for branch in branches for piece in branch.pieces(1)]
        shared, lengths = key.shape[1], np.repeat(list(map(len, paths)), heads)
        owners = np.arange(heads)[:, None] // (heads // shared)

        def columns(paths: Sequence[Nodes]) -> Tensor:
            return torch.from_numpy(np.concatenate([(path * shared + owners).ravel() for path in paths]))

        self._starts = torch.from_numpy(np.append(0, lengths.cumsum()))
        self._columns = to_keys = columns(paths)
        self._needed, nodes = None, len(key)
        if key.dtype != torch.float32:  # the product takes nothing else, so the keys that it needs are converted
            needed = np.unique(np.concatenate(paths))
            to_keys = columns([needed.searchsorted(path) for path in paths])
            self._needed, nodes = torch.from_numpy(needed), len(needed)
        self._seen = torch.sparse_csr_tensor(
            self._starts, to_keys, torch.zeros(len(to_keys)), (len(lengths), nodes * shared), check_invariants=False
        )
        self._table = torch.full((len(lengths), lengths.max()), -torch.inf)  # the rows' scores, padded for softmax
        self._cells = torch.from_numpy(np.flatnonzero(np.arange(lengths.max()) < lengths[:, None]))

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys = key if self._needed is None else key.index_select(0, self._needed).float()
        scores = torch.sparse.sampled_addmm(self._seen, query.flatten(0, 1).float(), keys.flatten(0, 1).T).values()
        weights = self._table.put_(self._cells, scores).softmax(1).take(self._cells).to(value.dtype)
        output = nn.functional.embedding_bag(
            self._columns, value.flatten(0, 1), self._starts[:-1], mode="sum", per_sample_weights=weights
        )
        return output.view(len(query), query.shape[1], -1)

"""What is kept of earlier forward passes."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from drillyard.machine import upload
from drillyard.model.graphs import Graphs

Places = slice | Tensor  # the nodes of some rows


class Cache:
    """Per-node tensors of the nodes computed so far. It takes memory as it fills."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self.slots: dict[object, Tensor] = {}
        self.graphs = Graphs()  # of passes that know the slots' addresses

    def reserve(self, nodes: int) -> None:
        """Make room on a GPU. A CPU has it from the start, in pages that cost nothing until they are written."""
        if nodes > self.size:
            self.size, self.graphs = min(max(3 * nodes // 2, 2048), self.capacity), Graphs()
            for name, slot in self.slots.items():
                if not slot.is_cpu:
                    self.slots[name] = self._slot(slot)
                    self.slots[name][: len(slot)] = slot

    def put(self, name: object, places: Places, rows: Tensor) -> Tensor:
        """Store these rows, and return those of all nodes."""
        if name not in self.slots:
            self.slots[name] = self._slot(rows)
        self.slots[name][places] = rows
        return self.slots[name]

    def keep(self, nodes: Sequence[int]) -> None:
        """These become the first nodes, and the rest is free."""
        for slot in self.slots.values():
            slot[: len(nodes)] = slot[upload(np.array(nodes, np.int64), slot.device)]

    def _slot(self, rows: Tensor) -> Tensor:
        if not rows.is_cpu:
            return rows.new_empty(self.size, *rows.shape[1:])
        # Pages of its own: in the allocator's heap, the untouched ones would be handed out and touched later.
        pages = mmap.mmap(-1, self.capacity * rows[0].nbytes, mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel without them
                pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=rows.dtype).view(self.capacity, *rows.shape[1:])

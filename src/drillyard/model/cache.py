"""What is kept of earlier forward passes."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from drillyard.machine import upload


class Cache:
    """Per-node tensors of the nodes computed so far. Pages that are never written cost no memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.slots: dict[object, Tensor] = {}

    def put(self, name: object, first: int, rows: Tensor) -> Tensor:
        """Store the rows of nodes `first` onward, and return those of all nodes."""
        if name not in self.slots and not rows.is_cpu:
            self.slots[name] = rows.new_empty(self.capacity, *rows.shape[1:])
        elif name not in self.slots:
            # Pages of its own: in the allocator's heap, the untouched ones would be handed out and touched later.
            pages = mmap.mmap(-1, self.capacity * rows[0].nbytes, mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with suppress(OSError):  # a kernel without them
                    pages.madvise(mmap.MADV_HUGEPAGE)
            self.slots[name] = torch.frombuffer(pages, dtype=rows.dtype).view(self.capacity, *rows.shape[1:])
        self.slots[name][first : first + len(rows)] = rows
        return self.slots[name]

    def keep(self, nodes: Sequence[int]) -> None:
        """These become the first nodes, and the rest is free."""
        for slot in self.slots.values():
            slot[: len(nodes)] = slot[upload(np.array(nodes, np.int64), slot.device)]

"""Decoding passes as CUDA graphs. A small model's thousand kernels take far longer to launch than to run.

A graph has fixed shapes and addresses. So a pass is padded to one of a few sizes, and its inputs are copied into those
of the first pass of that size.
"""

import gc
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor


def rounded(size: int, least: int) -> int:
    """Up to a power of two, or to one and a half times one."""
    step = 1 << max(size.bit_length() - 2, 0)
    return max(size + -size % step, least)


class Graphs:
    """They share their scratch memory, so an output holds only until the next call."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[Callable[[], Tensor], list[Tensor]]] = {}
        self._pool: Any = None

    def run(self, kind: object, work: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """`work` reads the `inputs`. Whatever else it depends on must be the same for all of its `kind`."""
        if kind in self._known:
            for own, new in zip(self._known[kind][1], inputs, strict=True):
                own.copy_(new)
        else:
            self._known[kind] = self._captured(work), list(inputs)
        return self._known[kind][0]()

    def _captured(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        work()  # which makes whatever has to outlast the graph
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the capture
        try:
            with torch.cuda.graph(graph, self._pool, _stream(torch.cuda.current_device()), "thread_local"):
                output = work()
        finally:
            if collects:
                gc.enable()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@cache
def _stream(device: int) -> torch.cuda.Stream:
    """One to capture on, with cuBLAS's workspace for it made."""
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)
    return stream

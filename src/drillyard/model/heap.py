"""When glibc's allocator hands freed memory back to the kernel.

By itself it does so at once, and faulting the pages in again takes a sixth of a step. If it never does, tensors of
ever new sizes leave holes, and the process grows to several times what it uses.
"""

import ctypes
import gc
import mmap
import platform
from pathlib import Path

LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
CROWDED = 1.5e9  # bytes


class Heap:
    """Keeps freed memory for reuse until the process has grown by `slack` bytes."""

    def __init__(self, slack: float) -> None:
        if LIBC:
            LIBC.mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its highest
            LIBC.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
            if _resident() > CROWDED:  # perhaps by an earlier run, whose model is in cycles of references
                gc.collect()
            self.release()
            self._ceiling = _resident() + slack

    def tidy(self) -> None:
        if LIBC and _resident() > self._ceiling:
            self.release()

    def release(self) -> None:
        if LIBC:
            LIBC.malloc_trim(0)


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

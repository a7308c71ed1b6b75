"""The device that tensors live on, and what the work costs there."""

import os
import resource
import sys
import time
from collections import defaultdict
from typing import Any, Literal

import torch

from drillyard.errors import InputError, summary


def find_device(name: str) -> torch.device:
    """Under `torchrun`, each process has a GPU of its own."""
    if name == "auto":
        name = (torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")).type
    if name.startswith("cuda") and (local := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1:
        if name != "cuda" or local > torch.cuda.device_count():
            raise InputError("Each process needs a GPU of its own. Start no more than there are, with --device auto.")
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        torch.ones(1, device=name).tolist()
    except (RuntimeError, AssertionError, ImportError) as error:  # each back end reports its absence in its own way
        raise InputError(f"The device '{name}' cannot be used. Choose cpu or auto. {summary(error)[:100]}") from None
    if (device := torch.device(name)).type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def best_precision(device: torch.device) -> Literal["float32", "bfloat16", "float16"]:
    """bfloat16 where the device multiplies it natively. Elsewhere it is slow."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float16"
    if device.type != "cpu":
        return "bfloat16" if device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0) else "float32"
    return "bfloat16" if _has_bfloat16() else "float32"


def working_type(tensor: torch.Tensor) -> torch.dtype:
    """What to multiply it in. Without instructions for bfloat16, PyTorch's products are up to 200 times slower."""
    widens = tensor.dtype == torch.bfloat16 and tensor.is_cpu and not _has_bfloat16()
    return torch.float32 if widens else tensor.dtype


def _has_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def upload(values: Any, device: torch.device) -> torch.Tensor:
    """Without waiting for the work that the device has queued."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def ran_out(error: BaseException) -> bool:
    """Of memory. Only CUDA has a type of error for it."""
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in str(error) for each in words)


class Stopwatch:
    """Adds up time by the name of the work."""

    def __init__(self, device: torch.device) -> None:
        self._accelerator = None if device.type == "cpu" else device
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, name: str) -> float:
        """The time since the last lap went to `name`. Returns the clock."""
        if self._accelerator:
            torch.accelerator.synchronize(self._accelerator)
        before, self._last = self._last, time.perf_counter()
        self._seconds[name] += self._last - before
        return self._last

    def take(self) -> dict[str, float]:
        """The sums so far, which then start again."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)

    def peak_gigabytes(self) -> float:
        """Of the whole process, or of the tensors on a CUDA device."""
        if self._accelerator and self._accelerator.type == "cuda":
            return torch.cuda.max_memory_allocated(self._accelerator) / 1e9
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9

"""The processes of one run under `torchrun`. Alone, each function here does the plain thing, and imports no torch.

Every process runs the same loop on the same episodes. They share out the playing and the forward and backward passes,
and the first of them keeps the run folder.
"""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from itertools import accumulate, groupby, pairwise
from typing import Any

lazy import torch
lazy from torch import OutOfMemoryError, distributed, nn

from drillyard.errors import DrillyardError, InputError, summary

BUCKET = 2**24  # gradient values in one exchange
PATIENCE = timedelta(hours=4)  # for a slow process. A dead one is noticed at once, by its closed connection
_PLACE: ContextVar[tuple[int, int]] = ContextVar("place", default=(0, 1))  # rank, and how many there are


def launched() -> tuple[int, int]:
    """This process's rank, and how many `torchrun` has started."""
    return (int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))) if "RANK" in os.environ else (0, 1)


def size() -> int:
    return _PLACE.get()[1]


def leads() -> bool:
    return _PLACE.get()[0] == 0


@contextmanager
def joined() -> Iterator[None]:
    """Work with the other processes, if there are any."""
    if launched()[1] > 1 and not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=PATIENCE)
        atexit.register(distributed.destroy_process_group)
    with _PLACE.set(launched()):
        yield


def share[T](items: Sequence[T], costs: Iterable[int] | None = None) -> list[T]:
    """This process's stretch of the items. Each stretch costs about the same, and some may be empty."""
    rank, count = _PLACE.get()
    sums = list(accumulate([1] * len(items) if costs is None else costs, initial=0))
    owners = (min((start + end) * count // (2 * sums[-1]), count - 1) for start, end in pairwise(sums))
    return [item for item, owner in zip(items, owners, strict=True) if owner == rank]


def gather[T](items: list[T]) -> list[T]:
    """Those of every process, in the order of their ranks."""
    if size() == 1:
        return items
    with _talking():
        distributed.all_gather_object(parts := [list[T]() for _ in range(size())], items)
    return [item for part in parts for item in part]


def led[T](job: Callable[[], T]) -> T:
    """Do it in the first process alone, and give every process its result."""
    if size() == 1:
        return job()
    box: list[Any] = [None]
    if leads():
        with _PLACE.set((0, 1)):
            box = [job()]
    with _talking():
        distributed.broadcast_object_list(box, 0)
    result: T = box[0]
    return result


def require_same(what: str, value: object) -> None:
    if any(other != value for other in gather([value])):
        raise InputError(f"The processes differ in their {what}. Start them all with the same command and files.")


def sum_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """A weight keeps having no gradient only where no process has one for it."""
    if size() == 1:
        return
    used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
    with _talking():
        distributed.all_reduce(used)
        chosen = [parameter for parameter, count in zip(parameters, used.tolist(), strict=True) if count]
        ends = accumulate(parameter.numel() for parameter in chosen)
        for _, members in groupby(zip(chosen, ends, strict=True), lambda pair: pair[1] // BUCKET):
            bucket = [parameter for parameter, _ in members]
            flat = torch.cat([(torch.zeros_like(own) if own.grad is None else own.grad).flatten() for own in bucket])
            distributed.all_reduce(flat := flat if flat.is_cuda else flat.cpu())  # gloo cannot reach Apple's GPU
            for own, part in zip(bucket, flat.split([own.numel() for own in bucket]), strict=True):
                own.grad = part.view_as(own).to(own.device)


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise DrillyardError(
            f"Another process has stopped, or cannot be reached. Start them all with `resume`. {summary(error)[:200]}"
        ) from error

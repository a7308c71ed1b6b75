"""The data of `fit`, as batches of tensors, with a position that a resumed run can return to."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from drillyard.errors import InputError

Collate = Callable[[list[Any]], Any]


class _Slices:
    """Batches of tensors that are in memory. A DataLoader would fetch and stack them row by row."""

    def __init__(self, tensors: list[Tensor], size: int, shuffle: bool) -> None:
        if len(lengths := {tensor.shape[:1] for tensor in tensors}) > 1 or () in lengths:
            shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
            raise InputError(f"The tensors have the shapes {shapes}. Each needs one row for each example.")
        self._tensors, self._size, self._shuffle = tensors, size, shuffle

    def __len__(self) -> int:
        return math.ceil(len(self._tensors[0]) / self._size)

    def __iter__(self) -> Iterator[Any]:
        if not self._shuffle:
            return zip(*(tensor.split(self._size) for tensor in self._tensors), strict=True)
        order = torch.randperm(len(self._tensors[0])).split(self._size)
        return ([tensor.index_select(0, rows.to(tensor.device)) for tensor in self._tensors] for rows in order)


def loader(data: Any, size: int, shuffle: bool, collate: Collate | None) -> Iterable[Any]:
    """Something that gives an epoch's batches each time that it is iterated over."""
    if isinstance(data, DataLoader):
        return data
    if isinstance(data, Sized) and not len(data):
        raise InputError("The data is empty.")
    if not collate and type(data) in (TensorDataset, tuple):
        parts = data.tensors if isinstance(data, TensorDataset) else data
        return _Slices([_tensor(part) for part in parts], size, shuffle)
    records: Any = data
    if not collate and hasattr(records, "with_format"):  # a Hugging Face data set, which otherwise gives lists
        data = records = records.with_format("torch")
    if isinstance(data, IterableDataset):
        return DataLoader(data, size, collate_fn=collate)
    if isinstance(data, Dataset | list | tuple) or hasattr(data, "__getitems__"):
        return DataLoader(records, size, shuffle, collate_fn=collate)
    raise InputError(
        f"The data cannot be {type(data).__name__}. "
        "Give a tuple of tensors (inputs, targets), a Dataset, a DataLoader or a list of records."
    )


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        return torch.from_numpy(np.array(values))
    except TypeError, ValueError:
        raise InputError(
            "A tuple of data must hold tables of numbers, as (inputs, targets). Give records as a list."
        ) from None


def length(batches: Iterable[Any]) -> int | None:
    """Batches in an epoch, unless they are a stream of unknown length."""
    return len(batches) if isinstance(batches, Sized) and isinstance(getattr(batches, "dataset", ()), Sized) else None


class Stream:
    """Goes through the batches epoch after epoch. A step never spans two epochs, so the last may be short."""

    def __init__(self, batches: Iterable[Any], device: torch.device, resumable: bool) -> None:
        self._batches, self._device, self._resumable = batches, device, resumable
        self._iterator: Iterator[Any] = iter(())
        self._start: dict[str, Tensor] = {}
        self.epoch = self._taken = 0

    def take(self, count: int) -> list[Any]:
        if not (batches := list(islice(self._iterator, count))):
            self._start = self._random_state() if self._resumable else {}
            self._iterator, self.epoch, self._taken = iter(self._batches), self.epoch + 1, 0
            if not (batches := list(islice(self._iterator, count))):
                raise InputError(f"The data gave no batch in epoch {self.epoch}. It must give its rows in every epoch.")
        self._taken += len(batches)
        return batches

    def position(self) -> dict[str, Tensor]:
        start = {f"start/{name}": state for name, state in self._start.items()}
        return self._random_state() | start | {"place": torch.tensor([self.epoch, self._taken])}

    def seek(self, position: Mapping[str, Tensor]) -> None:
        """A loader cannot skip ahead, so the epoch's batches so far are drawn again as they were."""
        self.epoch, self._taken = position["place"].tolist()
        self._start = {name.removeprefix("start/"): state for name, state in position.items() if "/" in name}
        self._set_random_state(self._start)
        self._iterator = iter(self._batches)
        for _ in islice(self._iterator, self._taken):
            pass
        self._set_random_state(position)

    def _generators(self) -> dict[str, torch.Generator]:
        owners = {"loader": self._batches, "sampler": getattr(self._batches, "sampler", None)}
        found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
        return {name: own for name, own in found.items() if own} | {"torch": torch.default_generator}

    def _random_state(self) -> dict[str, Tensor]:
        """Of every generator that shuffling, augmentation or dropout draws from."""
        legacy: Any = np.random.get_state()
        state = {name: generator.get_state() for name, generator in self._generators().items()}
        state["python"] = torch.tensor(random.getstate()[1])
        state["numpy"] = torch.tensor([*legacy[1].tolist(), *legacy[2:]], dtype=torch.float64)
        if self._device.type != "cpu":
            state["device"] = torch.get_device_module(self._device).get_rng_state(self._device)
        return state

    def _set_random_state(self, state: Mapping[str, Tensor]) -> None:
        for name, generator in self._generators().items():
            generator.set_state(state[name])
        random.setstate((3, tuple(state["python"].tolist()), None))
        *keys, place, waiting, gaussian = state["numpy"].tolist()
        np.random.set_state(("MT19937", np.array(keys, np.uint32), int(place), int(waiting), gaussian))
        if "device" in state:
            torch.get_device_module(self._device).set_rng_state(state["device"], self._device)

"""A checkpoint is one safetensors file: every tensor that a resume needs, with the rest as JSON in its header."""

import json
import logging
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from drillyard.errors import DrillyardError
from drillyard.runs.files import replacing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: Mapping[str, Any]
    tensors: Mapping[str, Mapping[str, Tensor]]  # by section, then by name


def save(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    """Older checkpoints go only after the new one has been read back and found equal to the live tensors."""
    parts = checkpoint.tensors.items()
    live = {f"{part}:{name}": tensor.cpu().contiguous() for part, named in parts for name, tensor in named.items()}
    header = json.dumps({"step": checkpoint.step, "state": checkpoint.state, "checksum": _checksum(live)})
    folder.mkdir(exist_ok=True)
    with replacing(folder / f"step-{checkpoint.step:06d}.safetensors") as draft:
        try:
            save_file(live, draft, {"drillyard": header})
            stored = _read(draft).tensors
        except SafetensorError as error:
            raise DrillyardError(f"The checkpoint could not be written: {error}") from error
        for part, named in checkpoint.tensors.items():
            for name, tensor in named.items():
                if not torch.equal(stored[part][name], tensor.cpu()):  # NaN fails too
                    raise DrillyardError(f"The checkpoint was discarded: {name} did not read back as the live tensor.")
    for path in [path for path in _paths(folder) if _step(path) <= checkpoint.step][:-keep]:
        path.unlink()


def latest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole. None where none has been written."""
    for path in reversed(paths := _paths(folder)):
        try:
            return _read(path)
        except (SafetensorError, json.JSONDecodeError) as error:
            log.warning("The checkpoint %s is damaged, and is passed over: %s", path.name, error)
    if paths:
        raise DrillyardError(f"Every checkpoint in {folder} is damaged. Restore one, or remove them to start again.")
    return None


def _read(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {}).get("drillyard", ""))
        flat = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118  # it is not iterable
    if _checksum(flat) != header["checksum"]:
        raise SafetensorError("its checksum does not match")
    tensors: dict[str, dict[str, Tensor]] = {}
    for key, tensor in flat.items():
        part, _, name = key.partition(":")
        tensors.setdefault(part, {})[name] = tensor
    return Checkpoint(header["step"], header["state"], tensors)


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def _paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-[0-9]*.safetensors"), key=_step)


def _step(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))

import pytest
import torch

from drillyard import DrillyardError
from drillyard.runs import checkpoints
from drillyard.runs.checkpoints import Checkpoint, latest, save


def checkpoint(step, value=1.0):
    return Checkpoint(step, {"opened": 2}, {"weights": {"a.b": torch.full((50,), value)}})


def test_only_the_newest_stay(tmp_path):
    for step in (1, 2, 10):
        save(tmp_path, checkpoint(step), keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000002.safetensors", "step-000010.safetensors"]
    assert (latest(tmp_path).step, latest(tmp_path).state) == (10, {"opened": 2})


@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content[:-9] + b"\7" * 9])
def test_a_damaged_checkpoint_is_passed_over_aloud(tmp_path, caplog, damage):
    for step in (1, 2):
        save(tmp_path, checkpoint(step), keep=2)
    first, second = sorted(tmp_path.iterdir())
    second.write_bytes(damage(second.read_bytes()))
    assert latest(tmp_path).step == 1
    assert "damaged" in caplog.text
    first.write_bytes(b"")
    with pytest.raises(DrillyardError, match="Every checkpoint"):
        latest(tmp_path)


def test_one_that_reads_back_wrong_never_replaces_a_good_one(tmp_path, monkeypatch):
    save(tmp_path, checkpoint(1), keep=1)
    with pytest.raises(DrillyardError, match="did not read back"):
        save(tmp_path, checkpoint(2, float("nan")), keep=1)
    write = checkpoints.save_file
    monkeypatch.setattr(
        checkpoints, "save_file", lambda tensors, *rest: write({k: v * 2 for k, v in tensors.items()}, *rest)
    )
    with pytest.raises(DrillyardError, match="checksum"):
        save(tmp_path, checkpoint(3), keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["step-000001.safetensors"]
